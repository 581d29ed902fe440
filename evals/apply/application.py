"""Has a run's sets answer the rows of a table."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, Self

import pandas as pd

from evals.analysis.cascade import are_unlike
from evals.apply.answers import AnswerReader, Result
from evals.apply.cache import AppliedCache, AppliedStore, RowCounter
from evals.apply.choice import Choice
from evals.apply.inputs import Inputs
from evals.apply.models import check_same_model
from evals.apply.spool import Spool, batches
from evals.apply.table import free_name, read_table
from evals.context import EvalContext
from evals.floor.indexer import query_of
from evals.runs.evaluator import Evaluator
from evals.scorers import Scoring
from evals.scorers.faults import CLEAN
from evals.types.cases import Case
from evals.types.notes import Note
from evals.types.progress import Progress
from evals.types.records import RunSet
from evals.types.spec import Spec
from handler_core.errors import HandlerError, RequestError
from handler_core.prompts import Chat
from handler_core.prompts.fields import field_name
from handler_core.settings import Limits
from handler_core.wording import counted

BATCH_ROWS = 1000  # in memory at one time; the engine idles a little at the end of each batch

Fields = tuple[int, dict[str, Any]]  # a row's number, and what the run can use of it


class Application:
    """Use it in a `with` block: `read`, then `answer`, then take the `results`.

    `say` gets each thing that the user should know, when it is found.
    """

    def __init__(self, choice: Choice, spec: Spec, limits: Limits, say: Callable[[Note], object]) -> None:
        self.choice, self._spec, self._limits, self.say = choice, spec, limits, say
        self._inputs = Inputs(choice.run, choice.sets, spec, limits)
        self._reader = AnswerReader(choice.run, choice.first.name, choice.score)
        self._stack = ExitStack()
        self.store = self._stack.enter_context(closing(AppliedStore(choice.run.folder.applied_file)))
        self.values: Spool[dict[str, Any]] = self._spool()
        self._fields: Spool[Fields] = self._spool()
        self._firsts: Spool[Result] = self._spool()
        self._seconds: Spool[Result] = self._spool()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def read(self, source: Path | pd.DataFrame) -> None:
        """Read the whole table, so that its faults are found before a model loads."""
        self.table = table = read_table(source, self._inputs.read_options, self._limits)
        for number, row in enumerate(islice(table.rows, self._spec.limit), 1):
            self.values.append(row.values)
            self._fields.append((number, self._inputs.picked(row.fields)))
        if not (self.values or isinstance(source, pd.DataFrame)):
            raise RequestError(f"{table.name} holds no rows.")
        notes = table.notes + self._inputs.check_columns(table.name, [*table.columns.values()])
        if self.values and not next(self._cases(), None):
            cause = self._case_of(next(iter(self._fields)))
            raise RequestError(f"No row of {table.name} can be used. The first: {cause}")
        for note in notes + self._name_columns():
            self.say(note)

    def prompts(self) -> Iterator[str | Chat]:
        """Yield all that may be sent: each usable row, under each set."""
        for cases in batches(self._cases(), BATCH_ROWS):
            recipes = [_with_picks(eval_set, cases).recipe for eval_set in self.choice.sets]
            yield from (case.to_send(recipe) for recipe in recipes for case in cases)

    def answer(self, context: EvalContext) -> None:
        """Ask the first set for all rows, and then the fallback for the unsure ones, so that each model loads once."""
        run, first, fallback = self.choice.run, self.choice.first, self.choice.fallback
        for eval_set in self.choice.sets:
            if eval_set.uses_model:
                context.backends.check_exists(eval_set)
        scoring = Scoring.choose([CLEAN], run.all_cases)
        evaluator = Evaluator(context, AppliedCache(context, self.store), scoring, seed=run.spec.seed)
        self._ask(evaluator, first, self._fields, self._firsts)
        if self._firsts and not any(result.has_reply for result in self._firsts):
            cause = next(result.error for result in self._firsts if result.set)
            raise HandlerError(f"Every row failed. The first: {cause}")
        self._check_likeness()
        if fallback:
            unsure: Spool[Fields] = self._spool()
            for fields, result in zip(self._fields, self._firsts, strict=True):
                if self._falls_back(result):
                    unsure.append(fields)
            self._ask(evaluator, fallback, unsure, self._seconds)

    def results(self) -> Iterator[dict[str, Any]]:
        """Yield the cells that each row gains, by the names of their columns."""
        for result, needs_review in self._outcomes():
            own = {"needs_review": needs_review, "answered_by": result.set} | vars(result)
            yield {name: (result.fields if is_field else own).get(key) for name, (key, is_field) in self.added.items()}

    def summary(self) -> list[Note]:
        answered, rows = Counter[str | None](), len(self.values)
        marked, failed, first_error = 0, 0, ""
        for number, (result, needs_review) in enumerate(self._outcomes(), 1):
            answered[result.set] += not (result.error or needs_review)
            marked, failed = marked + needs_review, failed + bool(result.error)
            first_error = first_error or (f"row {number:,}: {result.error[:200]}" if result.error else "")

        def share(count: int) -> str:
            return f"{count:,} ({count / max(rows, 1):.1%})"

        parts = [f"{each.name} answered {share(answered[each.name])}" for each in self.choice.sets]
        parts += [f"{share(marked)} {'is' if marked == 1 else 'are'} marked for review"] if marked else []
        notes = [Note(f"Of {counted(rows, 'row')}, {', and '.join(parts)}.", kind="conclusion")]
        if failed:
            notes.append(Note(f"{counted(failed, 'row has', 'rows have')} an error. The first is {first_error}"))
        return notes

    def _spool(self) -> Spool[Any]:
        return self._stack.enter_context(closing(Spool[Any]()))

    def _name_columns(self) -> list[Note]:
        """Give each added column a name that the table does not have."""
        wanted = {
            "answer": True,
            "confidence": True,
            "least_sure_field": bool(self._reader.fields),
            "needs_review": bool(self.choice.cascade),
            "answered_by": bool(self.choice.fallback),
            "error": True,
        }
        own, fields = [(key, False) for key in wanted if wanted[key]], [(key, True) for key in self._reader.fields]
        taken, names = {*map(field_name, self.table.columns)}, {}
        for column in own + fields:
            names[column] = free_name(column[0], taken)
            taken.add(field_name(names[column]))
        self.added = {names[column]: column for column in (own[0], *fields, *own[1:])}
        renamed = [f"{key} is {name}" for name, (key, _) in self.added.items() if name != key]
        return [Note(f"Since the names are taken, the new column {', and '.join(renamed)}.")] if renamed else []

    def _cases(self) -> Iterator[Case]:
        return (case for case in map(self._case_of, self._fields) if isinstance(case, Case))

    def _case_of(self, row: Fields) -> Case | RequestError:
        try:
            return self._inputs.case_of(row[1], row[0])
        except RequestError as error:
            return error

    def _ask(self, evaluator: Evaluator, eval_set: RunSet, rows: Spool[Fields], results: Spool[Result]) -> None:
        if not rows:
            return
        eval_set = self._checked(eval_set, evaluator.context)
        counter = RowCounter(evaluator.context, Progress(len(rows), unit=f"rows for {eval_set.name}"))
        for batch in batches(map(self._case_of, rows), BATCH_ROWS):
            cases = [case for case in batch if isinstance(case, Case)]
            counter.progress.total -= len(batch) - len(cases)
            prepared = _with_picks(eval_set, cases)
            outputs = {output.case_id: output for output in evaluator.evaluate([prepared], cases, counter)}
            for case in batch:
                if isinstance(case, Case):
                    results.append(self._reader.result_of(outputs[case.id], case, prepared))
                else:
                    results.append(Result(error=case.cause))
        self.say(Note(str(counter.progress)))

    def _checked(self, eval_set: RunSet, context: EvalContext) -> RunSet:
        """Load a set's model, and compare it with the evaluated one. No reply of a changed server is reused."""
        assert eval_set.info
        backend = context.backend_of(eval_set)
        if not backend.origin.endpoint:
            check_same_model(eval_set, backend.info)
            return eval_set
        if not context.servers.has_changed(backend):
            return eval_set
        cause = f"{eval_set.info.model} answers otherwise than in the run"
        if self.choice.cascade and eval_set is self.choice.first:
            raise RequestError(f"{cause}, so its threshold does not hold. Evaluate it again first.")
        self.say(Note(f"{cause}, so the run's figures may not hold.", kind="server"))
        revision = f"{eval_set.info.revision}, changed to {backend.origin.digest}"
        return eval_set.model_copy(update={"info": replace(eval_set.info, revision=revision)})

    def _check_likeness(self) -> None:
        if not (cascade := self.choice.cascade):
            return
        counts = Counter(self._stays(result) for result in self._firsts if result.has_reply)
        if are_unlike(tested := cascade.prediction.share, counts[True], counts.total()):
            text = (
                f"{cascade.set} is unsure of {counts[False] / counts.total():.0%} of these rows, and was of "
                f"{1 - tested.mean:.0%} in the run. They are unlike the tested ones, so the promise of "
                f"{100 * cascade.promise:g}% may not hold. Label some of them, and evaluate on those."
            )
            self.say(Note(text, kind="unlike_rows"))

    def _stays(self, result: Result) -> bool:
        return self.choice.threshold is None or result.stays(self.choice.threshold)

    def _falls_back(self, result: Result) -> bool:
        return bool(self.choice.fallback and result.set) and not self._stays(result)

    def _outcomes(self) -> Iterator[tuple[Result, bool]]:
        """Yield each row's last result, and whether it needs a review."""
        seconds = iter(self._seconds)
        for result in self._firsts:
            if self._falls_back(result):
                yield (second := next(seconds)), bool(second.error)
            else:
                yield result, not self._stays(result)


def _with_picks(eval_set: RunSet, cases: list[Case]) -> RunSet:
    """Find the nearest examples of a whole batch at once, where the set has such."""
    if not (eval_set.nearest and eval_set.index):
        return eval_set
    texts = [query_of(case, eval_set.template) for case in cases]
    return eval_set.model_copy(update={"index": eval_set.index.prepared_for(texts, eval_set.nearest)})
