"""Reads what earlier formats stored, so that no other module knows of them. Reading writes nothing."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from evals.types.cases import Case
from evals.types.outputs import Generated, Output, Turn
from evals.types.records import TUNED, Manifest, Server, ServerSample
from evals.types.sets import EvalSet, sent_fields
from handler_core.errors import LoadError
from handler_core.models.adapter_files import base_model_of
from handler_core.params import merge

Fields = dict[str, Any]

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


def upgraded_manifest(
    fields: Fields, cases: Callable[[bool], list[Case]], outputs: Callable[[], list[Output]]
) -> Fields:
    """`cases(True)` has a tuning's searched ones too."""
    if fields["format_version"] == 1:
        fields = _from_format_1(fields)
    if fields["format_version"] <= 2:
        fields = _from_format_2(fields, outputs())
    return _from_format_3(fields, cases) if fields["format_version"] <= 3 else fields


def upgraded_output(fields: Fields) -> Fields:
    """Give a line of format 1 or 2, which has its replies as texts, its turns."""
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


def upgraded_reviews(lines: list[Fields], run: Callable[[], tuple[Manifest, list[Case]]]) -> list[Fields]:
    """Name each row by its identity. Format 3 had its fingerprint, which stays where the run now lacks the row."""
    if not any("case_key" in line for line in lines):
        return lines
    manifest, cases = run()
    fields = sent_fields(manifest.sets)
    rows = {case.fingerprint: {"identity": case.identity(fields), "file_references": case.references} for case in cases}
    return [
        {"case_id": line["case_id"], "references": line["references"]} | rows[line["case_key"]]
        if line.get("case_key") in rows
        else line
        for line in lines
    ]


def upgraded_votes(lines: list[Fields], run: Callable[[], tuple[Manifest, list[Case]]]) -> list[Fields]:
    """Say whether both replies answered one prompt, which formats 1 and 2 did not."""
    if all(line.get("is_one_prompt") is not None for line in lines):
        return lines
    manifest, cases = run()
    by_id, recipes = {case.id: case for case in cases}, {eval_set.name: eval_set.recipe for eval_set in manifest.sets}

    def is_one_prompt(line: Fields) -> bool:
        case = by_id.get(line["case_id"])
        sent = [case.under(recipes[name]) for name in line["sets"] if case and name in recipes]
        return all((each.messages, each.prompt) == (sent[0].messages, sent[0].prompt) for each in sent)

    return [
        line | {"is_one_prompt": is_one_prompt(line)} if line.get("is_one_prompt") is None else line for line in lines
    ]


def upgraded_tuning(fields: Fields) -> Fields:
    """Take the winner's description out of the conclusion, which formats 1 to 3 stored whole."""
    ending = fields.get("conclusion", "").partition("never saw")[2]
    return {"winner": ending.removeprefix(": ").removeprefix(". Its best try was ").removesuffix(".")} | fields


def servers_in(manifest: Manifest, cases: list[Case], outputs: list[Output]) -> dict[str, Server]:
    """Take samples of each server's replies from the outputs, since formats 1 to 3 kept none."""
    by_id, servers = {case.id: case for case in cases if not case.follow_ups}, dict[str, Server]()
    weakest = sorted(outputs, key=lambda output: (next(iter(output.scores.values()), 1), output.key))
    for eval_set in manifest.sets:
        if eval_set.origin.endpoint and eval_set.info:
            server = servers.setdefault(eval_set.info.model, Server(revision=eval_set.info.revision))
            own = [each for each in weakest if each.set == eval_set.name and each.case_id in by_id and not each.error]
            for output in own[: 2 if server.samples else 5]:
                case = by_id[output.case_id]
                parameters = merge(case.parameters, eval_set.parameters, eval_set.constraint) | {"seed": output.seed}
                request: Fields = {"key": output.key, "prompt": case.to_send(eval_set.recipe), "parameters": parameters}
                server.samples.append(ServerSample(**request, reply=Generated.model_validate(dict(output))))
    return servers


def _from_format_3(old: Fields, cases: Callable[[bool], list[Case]]) -> Fields:
    spec = {name: value for name, value in old["spec"].items() if value is not None}
    spec |= {name: old[name] for name in ("repeats", "seed", "judge") if old.get(name)}
    if not spec.get("until_sure"):  # only that read the margin, which every run stored
        spec.pop("margin", None)
    specs = spec.get("scorers") or ["auto"]
    stated = {part for spec in specs for part in spec.split(":")} | {"clean", "clean (built in)", "pairwise", "loss"}
    scores = {
        name: info
        | {
            "is_automatic": "auto" in specs
            and ((not at and specs[0] == "auto") or name.partition(":")[0] not in stated)
        }
        for at, (name, info) in enumerate(old["scores"].items())
    }
    notes = [note | {"kind": "setup"} if note["kind"] == "warning" else note for note in old.get("notes", ())]
    if reason := old["state"].get("reason"):
        reason["kind"] = "setup"
    new = old | {"spec": spec, "scores": scores, "notes": notes}
    if not (tune := spec.get("tune")):
        return new

    search, all_cases = tune.get("search") or "parameters", cases(True)
    could_search_recipe = not tune.get("space") and 2 * sum(bool(case.references) for case in all_cases) > len(
        all_cases
    )
    spec |= tune | {"tune": True, "search": search if could_search_recipe and search == "parameters" else None}
    fields, held_back = sent_fields(map(EvalSet.model_validate, old["sets"])), {case.id for case in cases(False)}
    chosen_on = [case.identity(fields) for case in all_cases if case.id not in held_back]
    sets = [eval_set | {"chosen_on": chosen_on} if eval_set["name"] == TUNED else eval_set for eval_set in old["sets"]]
    return new | {"search": search, "sets": sets}


def _from_format_2(old: Fields, outputs: list[Output]) -> Fields:
    scores: Fields = {}
    for name in old.get("scorers", ()):
        scorer = name.partition(":")[0]
        if name in old.get("judged", ()):
            scores[name] = {"evidence": "preference" if scorer == "pairwise" else "judgement", "loads_model": True}
        else:
            scores[name] = (
                _LOSS if name in old.get("lower_is_better", ()) else _SCORES.get(scorer, {"evidence": "unknown"})
            )
    notes = [{"text": text, "kind": _kind_of_note(text)} for text in old.get("notes", ())]
    sequential = old.get("sequential") and old["sequential"] | {"max_looks": old["sequential"]["looks"]}
    return old | {
        "scores": scores,
        "notes": notes,
        "sequential": sequential,
        "state": {"phases": _phases(old, outputs)},
    }


def _phases(old: Fields, outputs: list[Output]) -> dict[str, bool]:
    """Work out how far a run of format 1 or 2 has come. Missing outputs are noticed for every format, elsewhere."""
    spec, sets = old["spec"], old["sets"]
    phases = {"search": any(eval_set["name"] == TUNED for eval_set in sets)} if spec.get("tune") else {}
    phases["generation"] = not old.get("sequential") or bool(old["sequential"].get("ending"))
    if judged := {*old.get("judged", ())}:
        unpaired = {output.case_id for output in outputs if output.error and output.set == sets[0]["name"]}
        due = (output for output in outputs if not (output.error or output.score_error or output.case_id in unpaired))
        phases["scoring"] = all(judged & output.scores.keys() for output in due)
    if spec.get("forgetting"):
        phases["forgetting"] = all(each.get("checkpoint") for each in sets if each["name"] in spec.get("sets", ()))
    return phases


def _kind_of_note(text: str) -> str:
    return next((kind for start, kind in _NOTE_KINDS.items() if text.startswith(start)), "setup")


def _from_format_1(old: Fields) -> Fields:
    """Format 1 had one model, and its cases hold the template and the system prompt already."""
    model, origin = old["model"], old.get("origin", {})
    dtype, _, quantization = model.get("dtype", "").partition("+")
    base = _base_of(model["model"]) if model.get("default_adapter") else ""
    model = model | {"dtype": dtype, "quantization": quantization, "base": base}
    sources = (model["model"], base, *origin.get("adapters", {}).values())
    origin = origin | {"folders": {name: str(Path(name).resolve()) for name in sources if name and Path(name).is_dir()}}
    was_automatic = any(_kind_of_note(note) == "scoring" for note in old.get("notes", ()))
    # It kept only a scorer's name. Without its pattern `regex` means something else, so it is marked as incomplete.
    scorers = [f"{name}:" if name == "regex" else name for name in old.get("scorers", ())]
    spec = {
        "sets": {eval_set["name"]: EvalSet.model_validate(eval_set).values for eval_set in old["sets"]},
        "scorers": [] if was_automatic else scorers[:-1] or scorers,
    }
    return old | {"spec": spec, "sets": [eval_set | {"info": model, "origin": origin} for eval_set in old["sets"]]}


def _base_of(adapter: str) -> str:
    from huggingface_hub import try_to_load_from_cache  # slow to import, and seldom needed

    with suppress(LoadError, ValueError):
        config = Path(adapter, "adapter_config.json")
        found = config if config.exists() else try_to_load_from_cache(adapter, config.name)
        return base_model_of(Path(found).parent)[0] if isinstance(found, str | Path) else ""
    return ""
