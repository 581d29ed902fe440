"""A profile is what a hand-written handler decided, as data: its defaults and the shape of its replies."""

import json
import tomllib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from handler_core.errors import LoadError, RequestError
from handler_core.params import clean
from handler_core.prompts import Chat, Prompt
from handler_core.prompts.recipe import Input, Recipe, fields_of_message, render
from handler_core.retrieval.index import INDEX_FILE, Index
from handler_core.turns.messages import Message


class Demo(BaseModel):
    """What the app's Task tab needs beside the recipe."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    notes: list[str] = []  # such as how the recipe scored
    shapes: dict[str, str] = {}  # of each field that takes a list or an object, an example in JSON
    tools: list[Any] = []


class Profile(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    parameters: dict[str, Any] = Field({}, description="Defaults that override the model's generation config.")
    fallback_parameters: dict[str, Any] = Field({}, description="Defaults that the generation config overrides.")
    string_input: Literal["raw", "user"] = Field("raw", description="Whether a string is raw text or a user turn.")
    system_prompt: str | None = Field(None, description="Put before a string that becomes a user turn.")
    recipe: Recipe = Field(
        Recipe(),
        description="`system`, `default_system`, `template`, `examples`, `nearest`, `prefill` and `mode`.",
    )
    one_string_only: bool = Field(False, description="Refuse every input but one string that is not blank.")
    reply: Literal["list", "object", "choices", "pipeline"] = Field(
        "list",
        description="`[{generated_text}]`, `{generated_text}`, `{choices: [{message, finish_reason}]}`, "
        "or as transformers' pipeline: a list for each of several inputs, and a conversation with its reply added.",
    )
    keep_special_tokens: bool = Field(False, description="Keep special tokens in the new text, the final EOS too.")
    strip: bool = Field(False, description="Strip white space from both ends of the text.")
    echo: bool = Field(False, description="Start the text with the prompt, unless `return_full_text` says otherwise.")
    abstain_below: float | None = Field(
        None, ge=0, le=1, description="Each reply then has its `confidence`, and `abstain` says if that is below this."
    )
    unknown_parameters: Literal["error", "ignore"] = Field("error", description="An ignored one is logged by name.")
    errors: Literal["raise", "object", "list"] = Field("raise", description="Raised, `{error}` or `[{error}]`.")
    long_prompt: Literal["error", "keep_end"] = Field("error", description="What a prompt past the context gets.")
    demo: Demo | None = Field(None, description="Open the app on its Task tab, which shows the `notes` in this.")

    @field_validator("parameters", "fallback_parameters")
    @classmethod
    def _valid(cls, parameters: dict[str, Any]) -> dict[str, Any]:
        return clean(parameters)

    @property
    def has_recipe(self) -> bool:
        return self.recipe != Recipe()

    def text_input(self, messages: list[Message], fields: Mapping[str, Any]) -> Input:
        """Return the input that a string stands for."""
        if self.string_input == "raw":
            return Input(Chat(messages), "raw", fields)
        system: list[Message] = [{"role": "system", "content": self.system_prompt}] if self.system_prompt else []
        return Input(Chat([*system, *messages]), "chat", fields)

    def with_recipe(self, prompt: Prompt, reply_so_far: str = "") -> Prompt:
        """Put the recipe around a client's prompt. A start of the reply follows the recipe's own."""
        if isinstance(prompt, list) or not self.has_recipe:
            return prompt + reply_so_far if isinstance(prompt, str) else prompt
        last = prompt if isinstance(prompt, str) else "".join(turn["content"] for turn in prompt.messages[-1:])
        is_question = isinstance(prompt, str) or [turn["role"] for turn in prompt.messages[-1:]] == ["user"]
        recipe = self.recipe if is_question else self.recipe.model_copy(update={"template": None})
        fields = fields_of_message(recipe.template or "", last)
        if isinstance(prompt, str):
            source = self.text_input([{"role": "user", "content": prompt}], fields)
        else:
            source, reply_so_far = Input(replace(prompt, prefill=""), "chat", fields), prompt.prefill
        rendered, rest = render(source, recipe), reply_so_far.removeprefix(recipe.prefill or "")
        return rendered + rest if isinstance(rendered, str) else replace(rendered, prefill=rendered.prefill + rest)


PROFILES = {
    "default": Profile(),
    "stock": Profile(fallback_parameters={"max_new_tokens": 20, "top_k": 50}, reply="pipeline", echo=True),
    "continuation": Profile(
        parameters={"max_new_tokens": 10, "temperature": 0.6, "top_k": 20, "top_p": 1.0},
        string_input="user",
        system_prompt="You are a helpful assistant.",
        keep_special_tokens=True,
        unknown_parameters="ignore",
    ),
    "choices": Profile(
        parameters={"max_new_tokens": 100, "temperature": 0.7, "top_p": 0.9},
        fallback_parameters={"top_k": 50},
        reply="choices",
        strip=True,
        errors="object",
    ),
    "instruct": Profile(
        parameters={"max_new_tokens": 64, "temperature": 1.0, "top_k": 64, "top_p": 0.95},
        string_input="user",
        errors="list",
    ),
    "batch": Profile(
        parameters={"do_sample": True},
        fallback_parameters={"max_new_tokens": 256, "temperature": 0.7, "top_k": 50, "top_p": 1.0},
        strip=True,
    ),
    "code": Profile(
        parameters={"max_new_tokens": 128, "temperature": 0.2, "top_k": 50, "top_p": 0.95},
        one_string_only=True,
        reply="object",
        echo=True,
        unknown_parameters="ignore",
        long_prompt="keep_end",
    ),
}


def load_profile(source: str) -> Profile:
    """A built-in profile, or a TOML or JSON file of fields, in which `extends` names the profile to start from."""
    if source in PROFILES:
        return PROFILES[source]
    if not Path(source).is_file():
        raise LoadError(f"No profile '{source}'. Choose from {', '.join(PROFILES)}, or give a .toml or .json file.")
    try:
        text = Path(source).read_text(encoding="utf-8-sig")
        fields = dict(json.loads(text) if source.lower().endswith(".json") else tomllib.loads(text))
        if (extends := fields.pop("extends", "default")) not in PROFILES:
            raise ValueError(f"extends: choose from {', '.join(PROFILES)}")
        base = PROFILES[extends].model_dump()
        if dict(fields.get("recipe", {})).get("nearest"):
            fields["recipe"] |= {"index": Index(Path(source).resolve().with_name(INDEX_FILE))}
        return Profile.model_validate(
            base | fields | {"parameters": base["parameters"] | clean(fields.get("parameters"))}
        )
    except ValidationError as error:
        raise LoadError(f"Profile {source}: {RequestError.from_validation(error)}") from None
    except (ValueError, TypeError) as error:
        raise LoadError(f"Profile {source}: {error}") from None
