"""The profile of an exported Space, which opens on a demo of its task."""

import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

from evals.analysis.summary import summary_of
from evals.export.contents import ExportSpec
from evals.export.examples import example_input
from evals.reports.columns import meaning_of
from handler_core.profiles import Demo
from handler_core.prompts.fields import field_name, fields_in
from handler_core.wording import counted, list_names


def demo_profile(spec: ExportSpec, notes: Sequence[str] = ()) -> dict[str, Any]:
    """Return the set's profile, with what the Task tab says beside its fields. `notes` come first."""
    example, names = example_input(spec), fields_in(spec.recipe.template or "")
    fields = {field_name(name): value for name, value in example.items()} if isinstance(example, dict) else {}
    shapes = {name: json.dumps(fields[name], ensure_ascii=False) for name in names if _is_nested(fields.get(name))}
    tools = spec.cases[0].tools if spec.cases and all(case.tools == spec.cases[0].tools for case in spec.cases) else []
    demo = Demo(notes=[*notes, *_on_score(spec), *_on_inputs(spec, tools)], shapes=shapes, tools=tools)
    return spec.profile | {"demo": demo.model_dump(exclude_defaults=True)}


def _is_nested(value: object) -> bool:
    return isinstance(value, list | dict)


def _on_score(spec: ExportSpec) -> Iterator[str]:
    if not (run := spec.run):
        return
    score = run.score_named(spec.score)
    row = summary_of(run, score).loc[spec.chosen.name]
    if math.isnan(row["mean"]):
        return
    interval = "" if math.isnan(row["low"]) else f" (95% interval: {row['low']:.3f} to {row['high']:.3f})"
    meaning = meaning_of(score, run.manifest).removesuffix(".")
    yield (
        f"On {counted(int(row['prompts']), 'row')} of {run.manifest.source}, it scored {row['mean']:.3f}{interval} "
        f"by {score}: {meaning[:1].lower()}{meaning[1:]}."
    )
    if not run.is_finished:
        yield "That test was not finished, so the score may be biased."
    if corrected := sum(case.file_references is not None for case in spec.cases):
        yield f"A review of its failures corrected {counted(corrected, 'reference')}, which can only raise a score."
    if trained := len(run.cases.keys() & run.manifest.train_overlap.keys() - run.searched):
        yield f"The model was trained on {trained:,} of the test's rows, so new inputs may score lower."


def _on_inputs(spec: ExportSpec, tools: list[Any]) -> Iterator[str]:
    """Say where a tested row had more than the page's fields can give."""
    if spec.lacks_layout:
        yield "The tested prompts were put together from several columns, so type a whole prompt."
    alone = (spec.inputs_of(case.model_copy(update={"tools": []}) if tools else case) for case in spec.cases)
    if any(isinstance(inputs, list) or (isinstance(inputs, dict) and "messages" in inputs) for inputs in alone):
        yield "Tested rows had their own system prompt, earlier turns, prefill or tools, which this page does not send."
    if of_rows := {name for case in spec.cases for name in spec.parameters_of(case)} - {"seed"}:
        yield f"Tested rows had their own {list_names(sorted(of_rows))}, which this page does not send."
