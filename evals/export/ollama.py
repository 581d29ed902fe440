"""A GGUF with a Modelfile. Every value is stated, since Ollama's own defaults are not neutral."""

from pathlib import Path
from typing import TYPE_CHECKING

from evals.backends.ollama import OllamaApi
from evals.export.card import write_file
from evals.export.carried import IN_THE_FOLDER, MARK, CarriedRecipe
from evals.export.chat_templates import ONE_MESSAGE, evaluated_text
from evals.export.contents import ExportSpec
from evals.export.gguf import build
from evals.export.model import context_of, notes_on
from evals.types.notes import Note
from handler_core.params import Params
from handler_core.turns.messages import Message

if TYPE_CHECKING:
    from handler_core.encoder import PromptEncoder

_SYSTEM, _ASKED, _ANSWERED = "SYSTEM7MARK", "ASKED7MARK", "ANSWERED7MARK"


def write_ollama(spec: ExportSpec, folder: Path) -> list[Note]:
    carried, params = CarriedRecipe(spec), Params.model_validate(spec.parameters)
    built = build(spec, folder, ollama_takes)
    tokenizer, notes = built.encoder.vocabulary.tokenizer, [*built.notes]
    template, takes_history = _go_template(carried, built.encoder, built.bos)  # its tokenizer adds the BOS

    values = {theirs: getattr(params, ours) for ours, theirs in OllamaApi.names.items() if ours not in ("seed", "stop")}
    values |= {"num_ctx": context_of(spec), "repeat_last_n": context_of(spec)}
    ends = tokenizer.convert_ids_to_tokens([*spec.model.token_ids["eos_token_id"], *params.eos_token_id])
    stops = [*dict.fromkeys([*ends, *params.stop])]
    lines = [f"FROM ./{built.file.name}", f'TEMPLATE """{template}"""']
    lines += [f"PARAMETER {name} {value}" for name, value in values.items()]
    lines += [f'PARAMETER stop """{stop}"""' for stop in stops if _fits_in_quotes(stop)]
    (folder / "Modelfile").write_text("\n".join(lines) + "\n", encoding="utf-8", newline="")

    duties = carried.duties(["json_schema"] if params.json_schema is not None else []) | (
        {} if all(map(_fits_in_quotes, stops)) else {"stop": stops}
    )
    write_file(
        folder / "README.md",
        "ollama.md.jinja",
        spec,
        duties=duties,
        built=built,
        untaken=untaken_parameters(spec),
        spellings={"Ollama": {"format": params.json_schema}} if "json_schema" in duties else {},
    )
    if untaken := untaken_parameters(spec):
        notes.append(Note(f"Ollama has no way to take {', '.join(untaken)}, so replies may differ from the run's."))
    if not takes_history or any(case.tools for case in spec.cases):
        notes.append(
            Note(f"The Modelfile's template has no place for tools{'' if takes_history else ' or earlier turns'}.")
        )
    return [*notes, *notes_on(duties), Note("Run `ollama create NAME` in that folder.")]


def ollama_takes(name: str) -> bool:
    return name in (*OllamaApi.names, "json_schema")


def untaken_parameters(spec: ExportSpec) -> list[str]:
    """Return those of the set's parameters that neither a Modelfile nor a request to Ollama can state."""
    changed = Params.model_validate(spec.parameters).changed()
    return [name for name in changed if not ollama_takes(name) and name not in ("eos_token_id", *IN_THE_FOLDER)]


def _go_template(carried: CarriedRecipe, encoder: "PromptEncoder", bos: str) -> tuple[str, bool]:
    """Cut a Go template out of the evaluated prompt. Also return whether it shows earlier turns."""

    def text(*earlier: Message, with_template: bool = False) -> str:
        return _text(carried, encoder, [*earlier, *ONE_MESSAGE], with_template).removeprefix(bos)

    head, _, tail = text().partition(MARK)
    opening = _literal(head)
    before, found, after = text({"role": "system", "content": _SYSTEM}).partition(MARK)[0].partition(_SYSTEM)
    if found:
        with_system = _literal(before) + "{{ .System }}" + _literal(after)
        opening = "{{ if .System }}" + with_system + "{{ else }}" + opening + "{{ end }}"
    longer = text({"role": "user", "content": _ASKED}, {"role": "assistant", "content": _ANSWERED})
    after_question, _, after_answer = longer.removeprefix(head + _ASKED).removesuffix(MARK + tail).partition(_ANSWERED)
    takes_history = longer == f"{head}{_ASKED}{after_question}{_ANSWERED}{after_answer}{MARK}{tail}"
    last = "{{ .Content }}".join(map(_literal, text(with_template=True).removeprefix(head).split(MARK)))
    turns = f"{{{{ if eq (len (slice $.Messages $i)) 1 }}}}{last}"
    for role, ending in (("user", after_question), ("assistant", after_answer)) if takes_history else ():
        turns += f"{{{{ else if eq .Role `{role}` }}}}{{{{ .Content }}}}{_literal(ending)}"
    return f"{opening}{{{{ range $i, $_ := .Messages }}}}{turns}{{{{ end }}}}{{{{ end }}}}", takes_history


def _text(carried: CarriedRecipe, encoder: "PromptEncoder", messages: list[Message], with_template: bool = True) -> str:
    return evaluated_text(encoder, carried.prompt_for(messages, with_template=with_template), carried.spec.parameters)


def _literal(text: str) -> str:
    """A Go string in plain ASCII, without the quotes that would end the Modelfile's own."""
    escaped = (
        "\\n"
        if character == "\n"
        else character
        if " " <= character <= "~" and character not in '"\\'
        else f"\\U{ord(character):08x}"
        for character in text
    )
    return '{{ "' + "".join(escaped) + '" }}' if text else ""


def _fits_in_quotes(text: str) -> bool:
    """A Modelfile has no escapes, and drops what cannot be printed."""
    return '"' not in text and text.replace("\n", "").isprintable()
