"""A run's results for other programs: JSON, Markdown and JUnit XML."""

import json
import re
from collections.abc import Callable
from dataclasses import asdict
from typing import Any
from xml.etree import ElementTree

import pandas as pd
from tabulate import tabulate

from evals.analysis import Comparison, Report
from evals.analysis.verdicts import Verdict
from evals.reports.cascade import curve_lines
from evals.reports.columns import readable
from evals.types.notes import Kind, Note
from handler_core.wording import Wording, as_key

OTHER_NOTES: tuple[Kind, ...] = ("columns", "scoring", "setup", "basis", "incomplete", "outputs", "usage")


def as_dict(report: Report, wording: Wording = as_key) -> dict[str, Any]:
    def texts(notes: list[Note]) -> list[str]:
        return [note.worded(wording) for note in notes]

    def comparison(part: Comparison) -> dict[str, Any]:
        return {"summary": _plain(part.summary), "verdicts": [*map(_verdict_fields, part.verdicts)]}

    return {
        "recommended": report.recommendation.leader if report.recommendation.is_sure else None,
        "recommendation": report.sentence,
        "findings": [{"kind": note.kind, "set": note.set, "message": note.worded(wording)} for note in report.findings],
        "score": report.score,
        "mapping": report.manifest.mapping.stated,
        "state": report.state.model_dump(include={"phases", "ending"}),
        **comparison(report.whole),
        "breakdowns": {breakdown.title: _plain(breakdown.table) for breakdown in report.breakdowns},
        "automation": report.automation and asdict(report.automation),
        "cascade": report.curve and asdict(report.curve) | {"chosen": report.cascade and asdict(report.cascade)},
        "confidence": {
            "accuracy_by_coverage": _plain(report.coverage.table),
            "notes": texts(report.notes_of("confidence")),
        },
        "failure_groups": [asdict(group) | {"set": report.set} for group in report.failures],
        "suspect_references": [*map(asdict, report.suspects + report.other_suspects)],
        "suspect_notes": texts(report.notes_of("suspects")),
        "tuning": {"prompt": report.tuned_prompt, "parts": report.tuned_parts} if report.tuned_prompt else None,
        "votes": texts(report.notes_of("votes")),
        "notes": texts(report.notes_of("conclusion", *OTHER_NOTES)),
        **({"slices": {label: comparison(part) for label, part in report.slices.items()}} if report.by else {}),
    }


def as_json(report: Report, wording: Wording) -> str:
    return json.dumps(as_dict(report, wording), indent=2, allow_nan=False)


def as_markdown(report: Report, wording: Wording) -> str:
    def comparison(part: Comparison) -> list[str]:
        verdicts = "\n".join(f"- {_escaped(f'{verdict.sentence} {verdict.figures}')}" for verdict in part.verdicts)
        return [_markdown_table("set", readable(part.summary, report.score)), verdicts]

    parts = [f"# {_escaped(report.name)}", f"**{_escaped(report.sentence)}**"]
    parts += [*(f"> {_escaped(note.worded(wording))}" for note in report.findings), *comparison(report.whole)]
    for breakdown in (breakdown for breakdown in (*report.breakdowns, report.coverage) if len(breakdown.table)):
        parts += [_escaped(breakdown.title), _markdown_table("", breakdown.cells)]
    parts += map(_escaped, curve_lines(report))
    parts += [_escaped(note.worded(wording)) for note in report.notes_of("votes", "conclusion", *OTHER_NOTES)]
    for label, part in report.slices.items():
        parts += [f"## {_escaped(f'{report.by}: {label}')}", *comparison(part)]
    return "\n\n".join(filter(None, parts))


def as_junit(report: Report, wording: Wording) -> str:
    root = ElementTree.Element("testsuites")
    for title, part in report.comparisons(report.name).items():
        counts = {"tests": str(len(part.checks)), "failures": str(sum(not check.passed for check in part.checks))}
        suite = ElementTree.SubElement(root, "testsuite", counts, name=title)
        properties = ElementTree.SubElement(suite, "properties")
        for name, mean in part.summary["mean"].items():
            ElementTree.SubElement(properties, "property", name=f"{name}: {report.score}", value=f"{mean:.4f}")
        for check in part.checks:
            case = ElementTree.SubElement(suite, "testcase", classname=title, name=f"{check.set}: {check.name}")
            if not check.passed:
                ElementTree.SubElement(case, "failure", message=check.note.worded(wording))
            ElementTree.SubElement(case, "system-out").text = check.note.worded(wording)
    ElementTree.indent(root)
    text = re.sub(r"[\x00-\x08\x0b-\x1f]", " ", ElementTree.tostring(root, encoding="unicode"))  # XML forbids these
    return '<?xml version="1.0" encoding="utf-8"?>\n' + text.encode("ascii", "xmlcharrefreplace").decode()


FORMATS: dict[str, Callable[[Report, Wording], str]] = {"json": as_json, "md": as_markdown, "junit": as_junit}


def _plain(table: pd.DataFrame) -> Any:
    return json.loads(table.to_json(orient="index"))


def _verdict_fields(verdict: Verdict) -> dict[str, Any]:
    difference = verdict.difference
    figures = {"difference": difference.mean, "low": difference.low, "high": difference.high}
    return {
        "set": verdict.candidate,
        "baseline": verdict.baseline,
        "outcome": verdict.outcome,
        "p": verdict.p,
        "sentence": verdict.sentence,
        "prompts": difference.count,
        "clusters": difference.clusters,
        "new_failures": verdict.new_failures,
        **{name: value if difference.clusters > 1 else None for name, value in figures.items()},
    }


def _markdown_table(corner: str, table: pd.DataFrame) -> str:
    rows = [[*map(_escaped, [name, *cells])] for name, cells in table.iterrows()]
    return tabulate(rows, [*map(_escaped, [corner, *table.columns])], "github", disable_numparse=True)


def _escaped(text: str) -> str:
    """Names and notes are users' text, so none may become markup."""
    text = re.sub(r"[\x00-\x1f\x7f-\x9f]+", " ", text)
    return re.sub(r"[\\`*\[\]<>|&~]|(?<!\w)_|_(?!\w)|^[#+-](?!\d)", lambda found: f"\\{found[0]}", text)
