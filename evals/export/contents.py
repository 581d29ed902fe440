"""All that an export must carry to write what was evaluated."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from evals.export.layout import is_assembled, shared_template
from evals.runs.constraints import constraint_for_row
from evals.runs.stored import StoredRun
from evals.runs.tasks import parameters_of
from evals.types.cases import Case
from evals.types.progress import Progress
from evals.types.records import RunSet
from handler_core.errors import RequestError
from handler_core.models.fingerprints import LOCAL
from handler_core.models.info import ModelInfo
from handler_core.params import BASE, FILTERS, resolve
from handler_core.prompts.fields import field_name, fields_in
from handler_core.prompts.recipe import Mode, Recipe

MARGIN = 0.05  # the loss of score that a served copy may have


@dataclass(frozen=True)
class GgufOptions:
    quant: str | None = None
    margin: float = MARGIN
    llama_cpp: str | None = None
    say: Callable[[str], object] = lambda step: None
    on_progress: Callable[[Progress], object] = lambda progress: None


@dataclass(frozen=True)
class ExportSpec:
    chosen: RunSet
    cases: list[Case] = field(default_factory=list)  # what all of them share is shipped too
    with_weights: bool = True  # whether an adapter in a folder may be copied; a visitor gets no weights
    run: StoredRun | None = None  # of the run that it was evaluated in
    abstain_below: float | None = None
    score: str | None = None  # which a served copy must hold, if not the deciding one
    gguf: GgufOptions = GgufOptions()

    @classmethod
    def of(cls, run: StoredRun, name: str | None) -> "ExportSpec":
        return cls(run.set_named(name), [*run.cases.values()], run=run)

    def __post_init__(self) -> None:
        if self.chosen.replies:
            raise RequestError(f"The set {self.chosen.name} takes its replies from the data, so it cannot be exported.")
        if self.chosen.origin.endpoint:
            raise RequestError("This set ran on an endpoint, so its model and its defaults are not known.")
        if self.chosen.server:
            raise RequestError(
                f"The set {self.chosen.name} is a GGUF file already. Choose the set that it was made of."
            )
        if self.chosen.was_never_saved:
            raise RequestError(f"The set {self.chosen.name} ran on weights in memory. Save them, and evaluate that.")
        if not self.chosen.info:
            raise RequestError(f"The set {self.chosen.name} has not been evaluated yet.")

    @property
    def model(self) -> ModelInfo:
        assert self.chosen.info
        return self.chosen.info

    @property
    def hub_revision(self) -> str | None:
        """Return the model's revision on the Hub, or None for a local folder."""
        return None if self.model.revision.startswith(LOCAL) else self.model.revision

    @property
    def quantization(self) -> str | None:
        """Ours. A model that is stored quantized needs no setting."""
        return self.model.quantization if self.model.quantization in ("int8", "4bit") else None

    @cached_property
    def shared_parameters(self) -> dict[str, Any]:
        first = self.cases[0].parameters if self.cases else {}
        return {
            name: value
            for name, value in first.items()
            if all(case.parameters.get(name) == value for case in self.cases)
        }

    @cached_property
    def parameters(self) -> dict[str, Any]:
        """Neutral values are stated too, so that no default of the model or of transformers can take their place."""
        chosen, outputs = self.chosen, self.run.by_set[self.chosen.name] if self.run else []
        room = {"max_new_tokens": max(rooms)} if (rooms := [output.room for output in outputs if output.room]) else {}
        params = resolve(
            self.model.defaults, chosen.unstated, room, self.shared_parameters, chosen.parameters, chosen.constraint
        )
        stated = {"max_new_tokens", "temperature", *FILTERS[:2], *self.model.defaults, *params.changed()}
        return params.model_dump(mode="json", include=stated - {"seed"})

    @property
    def adapter(self) -> tuple[str, str] | None:
        """The name and the source of the adapter that is used, unless the model is that adapter itself."""
        name, adapters = self.parameters.get("adapter", BASE), self.chosen.origin.adapters
        return (name, adapters[name]) if name in adapters else None

    @property
    def is_the_adapter(self) -> bool:
        """Whether the model is an adapter, and the set uses that one."""
        return bool(self.model.default_adapter) and self.chosen.adapter == self.model.default_adapter

    @cached_property
    def mode(self) -> Mode:
        """Decide how a string is sent. Where rows differ it is raw text, since others can come as conversations."""
        if not self.cases and not self.chosen.recipe.mode:
            is_chat = self.chosen.system or self.chosen.origin.profile.get("string_input") == "user"
            return "chat" if is_chat else "raw"
        return self.chosen.recipe.mode or _shared(case.input.mode for case in self.cases) or "raw"

    @cached_property
    def system(self) -> str | None:
        """The system prompt that a string gets."""
        if self.chosen.system is not None:
            return self.chosen.system or None
        if not self.cases:
            return self.chosen.origin.profile.get("system_prompt") if self.mode == "chat" else None
        return _shared(_own_system(case) for case in self.cases)

    @cached_property
    def recipe(self) -> Recipe:
        evaluated = self.chosen.recipe
        shared = {"prefill": _shared(case.prefill for case in self.cases) or None}
        shared["template"] = shared_template(self.cases)
        if self.mode == "raw":  # in a chat it is only the default, which a conversation's own replaces
            shared["system"] = self.system
        return evaluated.model_copy(
            update={name: value for name, value in shared.items() if getattr(evaluated, name) is None}
        )

    @property
    def prompt_parts(self) -> list[str]:
        """The names of what the export puts around an input."""
        recipe = self.recipe
        parts = {
            "system prompt": self.system,
            "template": recipe.template,
            "examples": recipe.examples,
            "nearest examples": recipe.nearest,
            "prefill": recipe.prefill,
        }
        return [name for name, part in parts.items() if part]

    @property
    def lacks_layout(self) -> bool:
        """Whether a client has to put its prompts together as the data's were."""
        return not self.recipe.template and any(map(is_assembled, self.cases))

    @property
    def profile(self) -> dict[str, Any]:
        parameters = dict(self.parameters)
        if not parameters["temperature"]:  # said this way, a request can still ask to sample
            del parameters["temperature"]
            parameters["do_sample"] = False
        profile = self.chosen.origin.profile | {
            "string_input": "user" if self.mode == "chat" else "raw",
            "system_prompt": self.system if self.mode == "chat" else None,
            "recipe": self.recipe.model_dump(exclude_defaults=True)
            | ({"default_system": self.system} if self.system and self.recipe.system is None else {}),
            "parameters": parameters,
        }
        profile.pop("demo", None)  # it tells the score of the app that the run was made in
        if self.abstain_below is not None:
            profile["abstain_below"] = self.abstain_below
        if not all(isinstance(self.inputs_of(case), str) for case in self.cases):
            profile.pop("one_string_only", None)
        return profile

    def inputs_of(self, case: Case) -> Any:
        """Return what a client sends for this row: only what the export cannot know."""
        chat, recipe = case.input.chat, self.recipe
        turns = [message for message in chat.messages if message["role"] != "system"]
        is_lone = (
            len(turns) <= 1
            and (bool(recipe.template) or [message["role"] for message in turns] == ["user"])
            and (recipe.mode or case.input.mode) == self.mode
            and (recipe.system is not None or _own_system(case) == self.system)
            and (recipe.prefill is not None or not chat.prefill)
            and not chat.tools
        )
        conversation = chat.with_prefill_as_message() if recipe.prefill is None else chat.messages
        as_conversation = {"messages": conversation} | ({"tools": chat.tools} if chat.tools else {})
        if recipe.template:
            names = fields_in(recipe.template)
            fields = {name: value for name, value in case.columns.items() if field_name(name) in names}
            only = next(iter(fields.values()))
            if not is_lone:
                return fields | as_conversation
            return only if len(fields) == 1 and isinstance(only, str) and only else fields
        if is_lone:
            return case.question
        if case.messages is None and not recipe.mode:
            return case.to_send(recipe.removing_what_it_replaces())
        return as_conversation if chat.tools else conversation

    def parameters_of(self, case: Case) -> dict[str, Any]:
        """The row's own parameters that the export does not hold."""
        names = case.parameters.keys() - self.shared_parameters.keys() - self.chosen.parameters.keys()
        if constraint_for_row(self.chosen, case) != self.chosen.constraint:
            names |= self.chosen.constraint.keys()
        return {name: value for name, value in parameters_of(case, self.chosen).items() if name in names}


def _own_system(case: Case) -> str | None:
    messages = case.input.chat.messages
    return messages[0]["content"] if messages and messages[0]["role"] == "system" else None


def _shared(values: Iterable[Any]) -> Any:
    """The value that all have, or None."""
    different = set(values)
    return different.pop() if len(different) == 1 else None
