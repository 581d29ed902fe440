"""Writes an export's text files. Each README is a model card, which quotes no test row."""

import json
import math
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jinja2
import yaml

from evals.analysis.summary import summary_of
from evals.export.contents import ExportSpec

TEMPLATES = Path(__file__).with_name("templates")
_templates = jinja2.Environment(loader=jinja2.FileSystemLoader(TEMPLATES), trim_blocks=True, keep_trailing_newline=True)
_templates.filters["python"] = repr
_templates.filters["shell"] = shlex.join
_templates.filters["json"] = lambda value: json.dumps(value, indent=2, ensure_ascii=False)


def write_file(file: Path, template: str, spec: ExportSpec, **values: Any) -> None:
    card = _card(spec) if file.name == "README.md" else {}
    file.write_text(_templates.get_template(template).render(values, card=card), encoding="utf-8", errors="replace")


def edit_json(file: Path, change: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
    file.write_text(json.dumps(change(json.loads(file.read_bytes())), indent=2) + "\n", encoding="utf-8")


def _card(spec: ExportSpec) -> dict[str, Any]:
    recipe = spec.recipe.model_dump(exclude={"examples"}, exclude_defaults=True) | {"mode": spec.mode}
    recipe |= {
        name: value for name, value in (("system", spec.system), ("examples", len(spec.recipe.examples))) if value
    }
    recipe |= {"parameters": spec.parameters} if spec.chosen.uses_model else {"method": spec.model.model}
    card: dict[str, Any] = {"recipe": recipe, "scores": []}
    metadata: dict[str, Any] = {"tags": ["handler-lab"]}
    if spec.hub_revision is not None:
        metadata["base_model"] = spec.model.base or spec.model.model
    if run := spec.run:
        rows = {score: summary_of(run, score).loc[spec.chosen.name] for score in [*run.scores, *run.metrics]}
        card["scores"] = [(score, row) for score, row in rows.items() if not math.isnan(row["mean"])]
        scored = {output.case_id for output in run.by_set[spec.chosen.name] if output.scores}
        card["data"] = {"name": run.manifest.source, "rows": len(scored), "precision": spec.model.precision}
        metrics = [{"type": score, "value": round(float(row["mean"]), 4)} for score, row in card["scores"]]
        dataset = {"name": run.manifest.source, "type": run.manifest.source}
        result = {"task": {"type": "text-generation"}, "dataset": dataset, "metrics": metrics}
        metadata["model-index"] = [{"name": spec.chosen.name, "results": [result]}] if metrics else []
    return card | {
        "metadata": yaml.safe_dump({key: value for key, value in metadata.items() if value}, sort_keys=False)
    }
