"""Reads what earlier formats stored. Reading writes nothing."""

from typing import Any

from evals.types.cases import Case
from evals.types.outputs import Output, Turn
from evals.types.records import TUNED, Manifest, Phase, RunState
from evals.types.sets import EvalSet

# Formats 1 and 2 knew a score only by its name, and a note only by its words.
_SCORES = {
    **{name: {"evidence": "class"} for name in ("choice", "choice_logprob")},
    **{name: {"evidence": "match"} for name in ("exact", "contains", "number", "math")},
    **{name: {"evidence": "overlap"} for name in ("f1", "chrf", "rouge_l")},
    **{name: {"evidence": "check"} for name in ("regex", "json", "json_schema", "assert", "tests", "tool_calls")},
    "label": {"evidence": "class", "aggregate": "classes"},
    "json_fields": {"evidence": "check", "aggregate": "fields"},
    "clean": {"evidence": "faults"},
}
_LOSS = {"evidence": "likelihood", "lower_is_better": True, "aggregate": "perplexity"}
_NOTE_KINDS = {"Scored by": "scoring", "Columns:": "columns"}
_UNPARSED_TURNS = "An earlier release kept the reasoning in this output's earlier turns. Use a new folder to redo it."


def upgraded_manifest(fields: dict[str, Any]) -> dict[str, Any]:
    if fields["format_version"] == 1:
        fields = _from_format_1(fields)
    if fields["format_version"] <= 2:
        fields = _from_format_2(fields)
    return _from_format_3(fields) if fields["format_version"] <= 3 else fields


def searched_rows(all_cases: list[Case], held_back: list[Case]) -> list[str]:
    """Before format 4, a tuned set did not record the rows that chose it."""
    held = {case.row_identity for case in held_back}
    return [case.row_identity for case in all_cases if case.row_identity not in held]


def upgraded_output(fields: dict[str, Any]) -> dict[str, Any]:
    """A line without `turns` has its replies as texts."""
    if "turns" in fields:
        return fields
    text, earlier_texts, tagged = fields.get("text", ""), fields.get("earlier_texts", []), fields.get("tagged_text")
    in_reasoning = fields.get("starts_in_reasoning", False)
    turns = [
        Turn.parse(reply, in_reasoning=in_reasoning) for reply in [*earlier_texts, text if tagged is None else tagged]
    ]
    turns[-1] = turns[-1].written_as(text)
    has_unparsed_turns = earlier_texts and tagged not in (None, text)
    warnings = [*fields.get("warnings", []), *([_UNPARSED_TURNS] if has_unparsed_turns else [])]
    return fields | {"turns": turns, "warnings": warnings}


def inferred_state(manifest: Manifest, outputs: list[Output]) -> RunState:
    """Formats 1 and 2 stored no state. Whether outputs are missing is checked for every format, and not here."""
    phases: dict[Phase, bool] = {}
    if manifest.spec.get("tune"):
        phases["search"] = any(eval_set.name == TUNED for eval_set in manifest.sets)
    phases["generation"] = not manifest.sequential or bool(manifest.sequential.ending)
    if judged := {name for name, score in manifest.scores.items() if score.loads_model}:
        unpaired = {output.case_id for output in outputs if output.error and output.set == manifest.sets[0].name}
        due = (output for output in outputs if not (output.error or output.score_error or output.case_id in unpaired))
        phases["scoring"] = all(judged & output.scores.keys() for output in due)
    if manifest.spec.get("forgetting"):
        named = (eval_set for eval_set in manifest.sets if eval_set.name in manifest.spec.get("sets", ()))
        phases["forgetting"] = all(eval_set.checkpoint for eval_set in named)
    return RunState(phases=phases)


def _from_format_3(old: dict[str, Any]) -> dict[str, Any]:
    """It did not say which scorers were chosen from the data."""
    specs = old["spec"].get("scorers") or ["auto"]
    stated = {part for spec in specs for part in spec.split(":")} | {"clean", "clean (built in)", "pairwise", "loss"}
    first = next(iter(old["scores"]), "")

    def is_automatic(name: str) -> bool:
        return "auto" in specs and ((name == first and specs[0] == "auto") or name.partition(":")[0] not in stated)

    return old | {"scores": {name: info | {"is_automatic": is_automatic(name)} for name, info in old["scores"].items()}}


def _from_format_2(old: dict[str, Any]) -> dict[str, Any]:
    scores: dict[str, Any] = {}
    for name in old.get("scorers", ()):
        scorer = name.partition(":")[0]
        if name in old.get("judged", ()):
            scores[name] = {"evidence": "preference" if scorer == "pairwise" else "judgement", "loads_model": True}
        else:
            scores[name] = (
                _LOSS if name in old.get("lower_is_better", ()) else _SCORES.get(scorer, {"evidence": "unknown"})
            )
    notes = [{"text": text, "kind": _kind_of_note(text)} for text in old.get("notes", ())]
    sequential = old.get("sequential")
    return old | {
        "scores": scores,
        "notes": notes,
        "sequential": sequential and sequential | {"max_looks": sequential["looks"]},
    }


def _kind_of_note(text: str) -> str:
    return next((kind for start, kind in _NOTE_KINDS.items() if text.startswith(start)), "warning")


def _from_format_1(old: dict[str, Any]) -> dict[str, Any]:
    """It had one model, and its cases hold the template and the system prompt already."""
    model, origin = old["model"], old.get("origin", {})
    dtype, _, quantization = model.get("dtype", "").partition("+")
    model = model | {"dtype": dtype, "quantization": quantization}
    was_automatic = any(_kind_of_note(note) == "scoring" for note in old.get("notes", ()))
    # It kept only a scorer's name. Without its pattern `regex` means something else, so it is marked as incomplete.
    scorers = [f"{name}:" if name == "regex" else name for name in old.get("scorers", ())]
    spec = {
        "data": None,
        "sets": {eval_set["name"]: EvalSet.model_validate(eval_set).values for eval_set in old["sets"]},
        "repeats": old.get("repeats", 1),
        "seed": old.get("seed", 0),
        "scorers": [] if was_automatic else scorers[:-1] or scorers,
    }
    return old | {"spec": spec, "sets": [eval_set | {"info": model, "origin": origin} for eval_set in old["sets"]]}
