"""A run's results for other programs: JSON, Markdown and JUnit XML."""

import json
import re
from collections.abc import Callable
from typing import Any
from xml.etree import ElementTree

import pandas as pd

from evals.analysis.gates import completeness_check, finding_checks, verdict_check
from evals.analysis.recommendation import recommend
from evals.analysis.remarks import notes_of
from evals.analysis.results import Results
from evals.analysis.summary import breakdowns_of, summary_of
from evals.analysis.verdicts import Verdict, within
from evals.analysis.voting import vote_notes
from evals.reports.insights import Insights
from evals.reports.summary import readable


def as_dict(
    results: Results, score: str | None = None, baseline: str | None = None, by: str | None = None
) -> dict[str, Any]:
    score = results.score_named(score)
    recommendation = recommend(results, score)
    found = {
        "recommended": recommendation.set,
        "recommendation": recommendation.sentence,
        "findings": [
            {"kind": finding.kind, "set": finding.set, "message": finding.message}
            for finding in recommendation.findings
        ],
        "score": score,
        "mapping": results.manifest.mapping.stated,
        "state": results.state.model_dump(include={"phases", "ending"}),
        **_comparison(results, score, baseline),
        "breakdowns": {
            breakdown.title: json.loads(breakdown.table.to_json(orient="index")) for breakdown in breakdowns_of(results)
        },
        **Insights(results, score, recommendation.leader).as_dict(),
        "votes": vote_notes(results),
        "notes": notes_of(results),
    }
    if by:
        found["slices"] = {label: _comparison(part, score, baseline) for label, part in results.slices(by).items()}
    return found


def as_json(results: Results, score: str | None, baseline: str | None, by: str | None) -> str:
    return json.dumps(as_dict(results, score, baseline, by), indent=2, allow_nan=False)


def as_markdown(results: Results, score: str | None, baseline: str | None, by: str | None) -> str:
    score = results.score_named(score)
    recommendation = recommend(results, score)
    parts = [f"# {_escaped(results.name)}", f"**{_escaped(recommendation.sentence)}**"]
    parts += [f"> {_escaped(finding.message)}" for finding in recommendation.findings]
    parts += _markdown_comparison(results, score, baseline)
    coverage = Insights(results, score, recommendation.leader).coverage
    for breakdown in [*breakdowns_of(results), *([coverage] if len(coverage.table) else [])]:
        parts += [_escaped(breakdown.title), _markdown_table("", breakdown.cells)]
    parts += map(_escaped, vote_notes(results) + notes_of(results))
    for label, part in (results.slices(by) if by else {}).items():
        parts += [f"## {_escaped(f'{by}: {label}')}", *_markdown_comparison(part, score, baseline)]
    return "\n\n".join(parts)


def as_junit(results: Results, score: str | None, baseline: str | None, by: str | None) -> str:
    """A set fails where `compare` would fail it."""
    score = results.score_named(score)
    parts = {results.name: results} | {
        f"{by}: {label}": part for label, part in (results.slices(by) if by else {}).items()
    }
    root = ElementTree.Element("testsuites")
    for title, part in parts.items():
        checks = [completeness_check(part, name) for name in part.set_names]
        verdicts = within(part, score, baseline)
        checks += [verdict_check(verdict, "worse") for verdict in verdicts]
        if part is results:
            checks += [
                check
                for verdict in verdicts
                if verdict.outcome != "worse"
                for check in finding_checks(results, score, verdict.set, verdict)
            ]
        counts = {"tests": str(len(checks)), "failures": str(sum(not check.passed for check in checks))}
        suite = ElementTree.SubElement(root, "testsuite", counts, name=title)
        properties = ElementTree.SubElement(suite, "properties")
        for name, mean in part.means(score).items():
            ElementTree.SubElement(properties, "property", name=f"{name}: {score}", value=f"{mean:.4f}")
        for check in checks:
            case = ElementTree.SubElement(suite, "testcase", classname=title, name=f"{check.set}: {check.name}")
            if not check.passed:
                ElementTree.SubElement(case, "failure", message=check.message)
            ElementTree.SubElement(case, "system-out").text = check.message
    ElementTree.indent(root)
    text = re.sub(r"[\x00-\x08\x0b-\x1f]", " ", ElementTree.tostring(root, encoding="unicode"))  # XML forbids these
    return '<?xml version="1.0" encoding="utf-8"?>\n' + text.encode("ascii", "xmlcharrefreplace").decode()


FORMATS: dict[str, Callable[[Results, str | None, str | None, str | None], str]] = {
    "json": as_json,
    "md": as_markdown,
    "junit": as_junit,
}


def _comparison(results: Results, score: str, baseline: str | None) -> dict[str, Any]:
    return {
        "summary": json.loads(summary_of(results, score).to_json(orient="index")),
        "verdicts": [_verdict_fields(verdict) for verdict in within(results, score, baseline)],
    }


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


def _markdown_comparison(results: Results, score: str, baseline: str | None) -> list[str]:
    table = _markdown_table("set", readable(summary_of(results, score), score))
    verdicts = [
        f"- {_escaped(f'{verdict.sentence} {verdict.figures}')}" for verdict in within(results, score, baseline)
    ]
    return [table, "\n".join(verdicts)] if verdicts else [table]


def _markdown_table(corner: str, table: pd.DataFrame) -> str:
    rows = [[corner, *table.columns], *([name, *cells] for name, cells in table.iterrows())]
    lines = ["| " + " | ".join(map(_escaped, row)) + " |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]])


def _escaped(text: str) -> str:
    """Names and notes are users' text, so none may become markup."""
    text = re.sub(r"[\x00-\x1f\x7f-\x9f]+", " ", text)
    return re.sub(r"[\\`*\[\]<>|&~]|(?<!\w)_|_(?!\w)|^[#+-](?!\d)", lambda found: f"\\{found[0]}", text)
