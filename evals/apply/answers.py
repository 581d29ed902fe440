"""The answer in a reply, as the run's scorer reads it."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any

from evals.runs.stored import StoredRun
from evals.scorers import Sample, choice, labels, numbers, symbolic
from evals.scorers.json_records import FIELDS, RECORD, record_in, values_by_field
from evals.scorers.registry import class_names, references_of
from evals.scorers.structure import json_or_none
from evals.scorers.types import Answer, Score, ScoreFunction
from evals.types.cases import Case
from evals.types.outputs import Output
from evals.types.records import RunSet

_CUT_OFF = "the reply was cut off at the token limit"
_MAX_FIELDS = 200  # that get a column
LARGEST_INTEGER = 2**53
_NONE_WORDS = 4  # a longer reply that names no class may be a refusal
_ABSENT = object()

Reader = Callable[[Answer], Any]  # gives None where the reply has no clear answer


@dataclass(frozen=True)
class Result:
    """What became of one row."""

    answer: Any = None
    fields: dict[str, Any] = field(default_factory=dict)  # of a JSON answer
    confidence: float | None = None
    least_sure_field: str | None = None
    error: str | None = None
    set: str | None = None  # None where the row could not be sent
    is_cut_off: bool = False
    has_reply: bool = False

    def stays(self, threshold: float) -> bool:
        """Tell whether the answer is one of those that the threshold vouches for."""
        return self.confidence is not None and self.confidence >= threshold and not (self.error or self.is_cut_off)


class AnswerReader:
    def __init__(self, run: StoredRun, name: str, score: str) -> None:
        """The set `name` shows which fields there are, where the references do not."""
        self._cases, self._classes = run.all_cases, run.manifest.mapping.classes
        self._references = [text for case in self._cases for text in references_of(case)[:1]]
        score = run.of_rows(score)
        # A score such as a judge's reads no answer, so another of the run may.
        scores = [score] if run.scores[score].reads_references else [score, *run.scores]
        kind = next((each for each in scores if self._reader_of(each)), "")
        replies = [output.turns[-1].answer for output in run.by_set[name]]
        are_records = 2 * sum(isinstance(json_or_none(reply), dict) for reply in replies) > len(replies)
        self._read: Reader = self._reader_of(kind) or (self._record if are_records else _text)
        self._is_class = kind in ("label", "choice")  # which is whole once it is named
        self.fields: list[str] = []
        if self._read == self._record:
            records = [json.dumps(record_in(reply)) for reply in replies]
            self.fields = [*(values_by_field(self._references) or values_by_field(records))][:_MAX_FIELDS]

    def result_of(self, output: Output, case: Case, eval_set: RunSet) -> Result:
        if output.error:
            return Result(error=output.error, set=eval_set.name)
        turn, is_cut_off = output.turns[-1], output.finish_reason == "length"
        # A reference of the run shows whether the prefill is a part of the answer.
        given = Sample(output, case.model_copy(update={"references": self._references[:1]}), eval_set).answers[-1]
        result = Result(confidence=output.confidence, set=eval_set.name, is_cut_off=is_cut_off, has_reply=True)
        if turn.is_unfinished or (answer := self._read(given)) is None:
            cause = _CUT_OFF if is_cut_off else "the reply has no clear answer"
            return replace(result, error=f"{cause}: {given.text.strip()}".removesuffix(": "))
        result = replace(result, answer=answer, error=_CUT_OFF if is_cut_off and not self._is_class else None)
        if not isinstance(answer, dict | list):
            return result
        is_its_field = _field_at(answer, turn.least_sure_field, _ABSENT) is not _ABSENT
        return replace(
            result,
            answer=json.dumps(answer, ensure_ascii=False),
            fields={path: _field_at(answer, path) for path in self.fields},
            least_sure_field=turn.least_sure_field if is_its_field else None,
        )

    def _reader_of(self, score: str) -> Reader | None:
        match score.partition(".")[0]:
            case "label" | "labels":
                classes = self._classes or class_names(self._cases)
                may_be_none = score == "labels" and any(case.labels == [] for case in self._cases)
                return _named_by(labels.label(classes, several=score == "labels"), classes[0], may_be_none=may_be_none)
            case "choice" | "choice_logprob":
                return _named_by(choice.choice, "A")
            case "number" | "closeness":
                is_comma_first = any(map(numbers.has_decimal_comma, self._references))
                return lambda answer: _in_cell(
                    numbers.given_number(answer, is_comma_first=is_comma_first, is_rating=score == "closeness")
                )
            case "math":
                return lambda answer: symbolic.expression_in(answer.text) or None
            case "sql":
                from evals.scorers.sql import query_text  # sqlglot takes a while to import

                return lambda answer: query_text(answer.text)
        return self._record if score.partition(".")[0] in (RECORD, FIELDS, "json", "json_schema") else None

    def _record(self, answer: Answer) -> Any:
        is_list = any(text.lstrip().startswith("[") for text in self._references[:1])
        record = record_in(answer.text, is_list=is_list)
        if not self.fields:
            return record if isinstance(record, dict | list) else None
        has_field = isinstance(record, dict) and any(path.startswith(tuple(record)) for path in self.fields)
        return record if has_field or (record == {} and "{}" in self._references) else None


def _text(answer: Answer) -> str | None:
    return answer.text.strip() or None


def _named_by(score: ScoreFunction, any_answer: str, *, may_be_none: bool = False) -> Reader:
    """Make a reader of a scorer, whose detail names what it read whatever the reference is."""

    def read(answer: Answer) -> str | None:
        case = (
            answer.case.model_copy(update={"labels": []})
            if may_be_none and len(answer.text.split()) <= _NONE_WORDS
            else answer.case
        )
        found = score(replace(answer, case=case, references=[any_answer]))
        if not isinstance(found, Score) or found.is_unclear:
            return None
        return found.detail[1] if isinstance(found.detail[1], str) else ", ".join(found.detail[1])

    return read


def _in_cell(number: Fraction | None) -> int | float | str | None:
    if number is None:
        return None
    if abs(number) > LARGEST_INTEGER:  # no table holds it as a number
        return str(number)
    return int(number) if number.denominator == 1 else float(number)


def _field_at(record: Any, path: str, default: Any = None) -> Any:
    """Return a record's field. A key may hold a dot itself."""
    if not isinstance(record, dict):
        return default
    if path in record:
        return record[path]
    key = next((key for key in record if path.startswith(f"{key}.")), None)
    return default if key is None else _field_at(record[key], path[len(key) + 1 :], default)
