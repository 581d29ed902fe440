"""A recipe written into a Jinja chat template. Its text stands in string literals, so none of it is ever code."""

import json
from typing import TYPE_CHECKING, Any

import jinja2

from evals.export.carried import MARK, CarriedRecipe
from handler_core.errors import RequestError
from handler_core.params import constraints_in
from handler_core.prompts import Chat
from handler_core.turns.messages import Message
from handler_core.wording import Hint

if TYPE_CHECKING:  # it imports torch, which takes seconds
    from handler_core.encoder import PromptEncoder

ONE_MESSAGE: list[Message] = [{"role": "user", "content": MARK}]
# Servers hand over a message's text as a string, or as a list of parts.
_TEXT_OF_LAST = (
    "{%- set lab = namespace(text=messages[-1]['content']) %}"
    "{%- if lab.text is not string and lab.text %}{%- set lab.text = '' %}"
    "{%- for part in messages[-1]['content'] %}{%- set lab.text = lab.text + part['text'] %}{%- endfor %}{%- endif %}\n"
)


def evaluated_text(encoder: "PromptEncoder", prompt: str | Chat, parameters: dict[str, Any]) -> str:
    """Render the whole text that the model saw, with its special tokens."""
    if isinstance(prompt, str):
        return encoder.vocabulary.tokenizer.decode(encoder.vocabulary.start_ids) + prompt
    is_constrained = bool(constraints_in(parameters))
    return encoder.chat_text(prompt, parameters.get("chat_template_kwargs", {}), is_constrained=is_constrained)[0]


def jinja_template(carried: CarriedRecipe, encoder: "PromptEncoder") -> str:
    """Raises unless it writes the evaluated prompt for the rows."""
    spec, tokenizer = carried.spec, encoder.vocabulary.tokenizer
    wanted = evaluated_text(encoder, carried.prompt_for(ONE_MESSAGE), spec.parameters)
    # Where the model's own template cannot be wrapped, the evaluated prompt for one message is the template.
    fixed = _TEXT_OF_LAST + f"{{{{- {_joined(wanted.split(MARK))} }}}}"
    candidates = [*(_wrapped(carried, tokenizer, wanted) if spec.mode == "chat" else ()), fixed]
    chats = [chat for case in spec.cases[:20] if not (chat := carried.sent_by_client(case)).prefill and not chat.tools]
    conversations = [ONE_MESSAGE, *(chat.messages for chat in chats)]
    expected = [evaluated_text(encoder, carried.prompt_for(messages), spec.parameters) for messages in conversations]
    for template in candidates:
        if [_rendered(tokenizer, template, messages) for messages in conversations] == expected:
            return template
    raise RequestError(
        "This recipe cannot be written into the model's chat template.",
        hint=Hint("Ship our handler", "to", ("endpoint",)),
    )


def _wrapped(carried: CarriedRecipe, tokenizer: Any, wanted: str) -> list[str]:
    """The model's own template, on messages to which the recipe has been applied. The reply's start follows it."""
    spec, recipe = carried.spec, carried.recipe
    variables = spec.parameters.get("chat_template_kwargs", {})
    if not all(name.isidentifier() for name in variables):
        return []
    lines = [f"{{%- set {name} = {_literal(value)} %}}\n" for name, value in variables.items()]
    if (around := carried.around_message) and around != ["", ""]:
        last = f"{{'role': 'user', 'content': {_joined(around)}}}"
        replace_last = f"{{%- set messages = messages[:-1] + [{last}] %}}"
        lines += [_TEXT_OF_LAST, f"{{%- if messages[-1]['role'] == 'user' %}}{replace_last}{{%- endif %}}\n"]
    prompt = carried.prompt_for(ONE_MESSAGE)
    assert isinstance(prompt, Chat)
    system = [message for message in prompt.messages if message["role"] == "system"]
    examples = prompt.messages[len(system) : -1]
    if system or examples or recipe.system is not None:
        first_message = "messages[:1]" if recipe.system is None else _literal(system)
        lines.append(
            f"{{%- if messages[0]['role'] == 'system' %}}"
            f"{{%- set messages = {first_message} + {_literal(examples)} + messages[1:] %}}"
            f"{{%- else %}}{{%- set messages = {_literal(system + examples)} + messages %}}{{%- endif %}}\n"
        )
    own_template = tokenizer.get_chat_template()
    found = []
    for opens_reply in ("add_generation_prompt", "false"):  # a reply's start may replace the generation prompt
        preamble = (
            f"{{%- set lab_opens_reply = add_generation_prompt %}}{{%- set add_generation_prompt = {opens_reply} %}}"
        )
        template = "".join([*lines, preamble, "{{- '' }}", own_template.removesuffix("\n")])
        if (text := _rendered(tokenizer, template, ONE_MESSAGE)) and wanted.startswith(text):
            found.append(
                f"{template}{{% if lab_opens_reply %}}{{{{ {_literal(wanted.removeprefix(text))} }}}}{{% endif %}}"
            )
    is_unchanged = not lines and _rendered(tokenizer, own_template, ONE_MESSAGE) == wanted
    return [own_template] if is_unchanged else found


def _rendered(tokenizer: Any, template: str, messages: list[Message]) -> str | None:
    try:
        return str(
            tokenizer.apply_chat_template(messages, chat_template=template, add_generation_prompt=True, tokenize=False)
        )
    except jinja2.TemplateError:
        return None


def _joined(texts: list[str]) -> str:
    return " + lab.text + ".join(map(_literal, texts))


def _literal(value: Any) -> str:
    """JSON is Jinja too, but for its null."""
    return "none" if value is None else json.dumps(value, ensure_ascii=False)
