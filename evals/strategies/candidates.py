"""The prompts that a search can make of a file: from its columns, its classes and its own rows."""

import random
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, zip_longest
from typing import Any

from rapidfuzz import fuzz, process, utils

from evals.context import EvalContext
from evals.datasets.overlap import overlap
from evals.floor.indexer import NO_FLOOR
from evals.runs.evaluator import with_model
from evals.runs.plan import Plan
from evals.scorers.numbers import states_number
from evals.strategies.abilities import Abilities
from evals.types.cases import Case
from evals.types.records import RunSet
from evals.types.sets import EvalSet
from handler_core.errors import RequestError
from handler_core.params import means_to_sample
from handler_core.prompts.recipe import Mode
from handler_core.wording import counted, list_names

_MAX_EXAMPLES = 160
_POOL = 4  # examples of each class, at most; without classes, four times as many in all
_LEAST_NEW_TOKENS = 32
_NEAREST = (8, 4)
_EXTENDED = {"system", "template"}  # a candidate's holds the baseline's
_COMPARED = 100  # rows of a class


@dataclass(frozen=True)
class Candidate:
    """A recipe to try, as its changes to the baseline."""

    mode: Mode | None = None
    template: str | None = None
    system: str | None = None
    prefill: str | None = None
    constrain: bool = False
    examples: tuple[int, ...] = ()  # places in the pool
    nearest: int = 0  # so many training rows are picked for each prompt

    def __str__(self) -> str:
        if self == Candidate():
            return "the prompt as it is, with greedy decoding unless you or the model want otherwise"
        parts = [counted(len(self.examples), "example") if self.examples else "no examples added"]
        parts = [f"the {self.nearest} nearest examples"] if self.nearest else parts
        parts += ["as raw text"] if self.mode == "raw" else []
        texts = {"the layout": self.template, "the instruction": self.system, "the prefill": self.prefill}
        parts += [f"{name} {text if len(text) < 80 else text[:77] + '…'!r}" for name, text in texts.items() if text]
        return ", ".join([*parts, *(["only allowed answers"] if self.constrain else [])])

    def without_each_part(self) -> dict[str, "Candidate"]:
        others = {
            "the examples": replace(self, examples=(), nearest=0),
            "raw text": replace(self, mode=None),
            "the layout": replace(self, template=None),
            "the instruction": replace(self, system=None),
            "the prefill": replace(self, prefill=None),
            "the constraint": replace(self, constrain=False),
        }
        return {part: other for part, other in others.items() if other != self}


class Recipes:
    """Examples come from the training data, or else from the searched rows, of which the others are `scored`."""

    def __init__(self, plan: Plan, searched: list[Case], context: EvalContext) -> None:
        self._context = context
        self._plan, self._baseline, self._random = plan, plan.sets[0], random.Random(plan.spec.seed)
        self._abilities = Abilities(self._baseline, context)
        self._classes = plan.mapping.classes
        self._references = [case.references[0] for case in searched if case.references]
        self._is_arithmetic = not self._classes and all(map(states_number, self._references))
        searched_ids = {case.id for case in searched}
        held_back = [case for case in plan.cases if case.id not in searched_ids]
        trained = self._random.sample(plan.trained, len(plan.trained))
        self.pool = self._drawn(trained, plan.cases, _MAX_EXAMPLES)
        self.is_from_training, self.scored = bool(self.pool), searched
        if not self.pool:
            self.pool = self._drawn(searched, held_back, min(_MAX_EXAMPLES, len(searched) // 2))
            is_example = {*(case.id for case in self.pool), *overlap(searched, self.pool)} if self.pool else set()
            self.scored = [case for case in searched if case.id not in is_example] or searched
        if self._has_fixed_examples:
            self.pool, self.scored = [], searched
        self._round = len({case.references[0] for case in self.pool}) if self._classes else 2

    def set_of(self, candidate: Candidate, name: str) -> RunSet:
        """Raises where the file, the baseline or its server does not allow the candidate."""
        fixed = self._baseline.values
        changes = {key: value for key, value in vars(candidate).items() if value and key not in ("examples", "nearest")}
        changes |= {"shots": candidate.nearest, "pick": "nearest"} if candidate.nearest else {}
        if clashes := [key for key in changes.keys() - _EXTENDED if fixed.get(key, changes[key]) != changes[key]]:
            raise RequestError("the baseline states it", clashes[0])
        is_sampling_open = self._abilities.takes_temperature and not (means_to_sample(fixed) or fixed.get("do_sample"))
        values = {key: value for key, value in fixed.items() if key != "do_sample" or not is_sampling_open}
        values |= changes | ({"temperature": 0} if is_sampling_open else {})
        eval_set = EvalSet.of(name, self._limits(candidate) | values)
        run_set = self._plan.completed(eval_set, [self.pool[at] for at in candidate.examples])
        return with_model(run_set.model_copy(update={"shots": run_set.example_rows or run_set.shots}), self._context)

    @property
    def _has_fixed_examples(self) -> bool:
        return self._baseline.shots is not None or bool(self._baseline.nearest)

    def seeds(self) -> list[Candidate]:
        """The likeliest first."""
        start = Candidate(constrain=not self.no_constraint_because and not self._is_arithmetic, examples=self._first(1))
        layouts = self._layouts()
        is_one_turn = all(len(case.messages or ()) < 3 and not (case.follow_ups or case.tools) for case in self.scored)
        may_be_raw = is_one_turn and (self.pool or self._baseline.shots) and self._abilities.takes_raw_text
        seeds = [replace(start, mode="raw", template=layout) for layout in layouts if may_be_raw]
        seeds += [start, *(replace(start, template=layout) for layout in layouts[:1])]
        return [*seeds, *(replace(start, examples=(), system=text) for text in [None, *self._instructions()])]

    def with_nearest(self, best: Candidate) -> list[Candidate]:
        """Vary a recipe so that each row gets its own examples. Without `train`, they are the other searched rows."""
        indexer, stated = self._plan.indexer, self._baseline.shots
        if not indexer or self._plan.spec.embedder == NO_FLOOR or self._baseline.pick or stated is not None:
            return []
        is_one_turn = all(len(case.messages or ()) < 3 and not case.follow_ups for case in self.scored)
        counts = (count for count in _NEAREST if is_one_turn and 2 * count <= len(indexer.rows))
        return [replace(best, examples=(), nearest=count) for count in counts]

    def counts(self, best: Candidate) -> list[Candidate]:
        return [replace(best, examples=self._first(rounds), nearest=0) for rounds in (2, 3, 4, 8)]

    def draws(self, best: Candidate) -> list[Candidate]:
        """The same examples in other orders, and the pool's last in the place of its first."""
        count = len(best.examples)
        drawn = [best.examples, best.examples, tuple(range(len(self.pool) - count, len(self.pool)))]
        return [replace(best, examples=tuple(self._random.sample(places, count))) for places in drawn]

    def wordings(self, best: Candidate) -> list[Candidate]:
        variants = [replace(best, system=text) for text in self._instructions()]
        variants += [replace(best, template=layout) for layout in self._layouts()]
        variants += [] if self.no_constraint_because else [replace(best, constrain=not best.constrain)]
        prefill = "Let's think step by step." if self._is_arithmetic else f"{self._answer_name}:"
        may_prefill = best.mode != "raw" and self._abilities.takes_prefill
        return [*variants, replace(best, prefill=prefill)] if may_prefill else variants

    def _drawn(self, cases: list[Case], tested: list[Case], most: int) -> list[Case]:
        """Draw examples in rounds that each have one of every class. None repeats a tested row, even nearly."""
        by_class: dict[str, list[Case]] = defaultdict(list)
        for case in cases:
            is_usable = case.references and not case.follow_ups and len(case.messages or ()) < 3
            if is_usable and (not self._classes or case.labels or case.references[0] in self._classes):
                by_class[case.references[0] if self._classes else ""].append(case)
        size = _POOL if self._classes else 4 * _POOL
        shortlists = [_typical_first(members[:_COMPARED], name) for name, members in by_class.items()]
        repeated = overlap([*chain(*shortlists)], tested) if shortlists else {}
        kept = [[case for case in shortlist if case.id not in repeated][:size] for shortlist in shortlists]
        return [case for case in chain(*zip_longest(*kept)) if case][:most]

    def _first(self, rounds: int) -> tuple[int, ...]:
        places = range(min(len(self.pool), rounds * self._round))
        return tuple(random.Random(self._plan.spec.seed).sample(places, len(places)))

    @cached_property
    def no_constraint_because(self) -> str:
        """Say why the search cannot turn the constraint on and off, or nothing if it can."""
        if "constrain" in self._baseline.values:
            return "the baseline states it"
        try:
            self.set_of(Candidate(constrain=True), "")
        except RequestError as error:
            return error.message
        return ""

    @cached_property
    def own_instructions(self) -> set[str]:
        """The system prompts that rows bring, which a candidate's would replace. A row without one has an empty one."""
        firsts = (case.input.chat.messages[:1] for case in self._plan.cases if self._baseline.system is None)
        texts = {"".join(turn["content"] for turn in first if turn["role"] == "system") for first in firsts}
        return texts if any(texts) else set()

    def notes_on(self, winner: Candidate) -> list[str]:
        notes = []
        if winner.examples:
            source = "the training data" if self.is_from_training else "the searched rows"
            notes.append(f"The examples of the tuned set come from {source}.")
            if self._plan.trained and not self.is_from_training:
                notes.append("No training row could be one: each repeats a test row, or has no reference that fits.")
            shown = {name for at in winner.examples for name in self.pool[at].labels or self.pool[at].references}
            if missing := [name for name in self._classes if name not in shown]:
                notes.append(f"None of them has the class {list_names(missing)}.")
        if winner.nearest:
            source = "the training data" if self._plan.trained else "the searched rows"
            notes.append(
                f"The tuned set picks its examples from {source}. Its prompts share no start, so they cost more."
            )
        if winner.system and self.own_instructions:
            notes.append("The instruction of the tuned set takes the place of the rows' own system prompt.")
        if not self._abilities.takes_raw_text:
            notes.append("The search tried only chat, since the server takes no raw text.")
        if self._classes and self.no_constraint_because:
            notes.append(f"The search did not try “only allowed answers”: {self.no_constraint_because}.")
        return notes

    @property
    def _answer_name(self) -> str:
        return _title(next(iter(self._plan.mapping.answer_paths), "answer"))

    def _layouts(self) -> list[str]:
        """List the templates to try, with the file's own column names and with usual ones."""
        mapping = self._plan.mapping
        body = self._baseline.template or mapping.template
        if not body or any(case.options for case in self.scored):
            return []
        by_columns = "\n".join(part if "{" in part else f"{_title(part)}: {{{part}}}" for part in mapping.prompt)
        usual = f"Message: {body}\nClass:" if self._classes else f"Question: {body}\nAnswer:"
        layouts = [f"{self._baseline.template or by_columns}\n{self._answer_name}:", usual, f"Input: {body}\nOutput:"]
        return [layout for layout in dict.fromkeys(layouts) if self._fits(layout)]

    def _fits(self, layout: str) -> bool:
        """Tell whether a template holds all of each row's prompt, however the file puts that together."""
        recipe = self._baseline.recipe.model_copy(update={"examples": [], "nearest": 0})
        with_layout = recipe.model_copy(update={"template": layout})
        try:
            pairs = [(case.under(recipe).question, case.under(with_layout).question) for case in self._plan.cases]
        except RequestError:
            return False
        return all({*before.split()} <= {*after.split()} for before, after in pairs)

    def _instructions(self) -> list[str]:
        """List the system prompts to try. There are none where rows have their own, which one would replace."""
        if self.own_instructions:
            return []
        if self._classes:
            texts = ["Classify each text. Answer only with one of these classes: {classes}."]
        elif self._is_arithmetic:
            texts = ["Solve the problem step by step, and end with the final number."]
        else:
            texts = ["Answer briefly, with the answer alone."]
        return [f"{self._baseline.system}\n\n{text}" if self._baseline.system else text for text in texts]

    def _limits(self, candidate: Candidate) -> dict[str, Any]:
        """A reply may not run far past the longest reference, unless it works its way there."""
        limits: dict[str, Any] = {}
        longest = max(len(reference.encode()) for reference in self._references)
        may_think = self._abilities.is_server and candidate.mode != "raw"  # unseen, and within the limit
        if not (self._is_arithmetic or may_think) and longest < 128:
            limits["max_new_tokens"] = max(_LEAST_NEW_TOKENS, 2 * longest)
        if candidate.mode == "raw" and not (candidate.constrain or self._baseline.constrain):
            has_paragraphs = any("\n\n" in reference for reference in self._references)
            next_example = (candidate.template or "").partition("{")[0].strip() if has_paragraphs else ""
            limits["stop"] = [f"\n\n{next_example}"]
        return limits


def _typical_first(cases: list[Case], name: str) -> list[Case]:
    """Sort a class's rows by how much each resembles the others and the class's name."""
    if not name:
        return cases
    texts = [case.headline[:500] for case in cases]
    likeness = process.cdist(texts, [*texts, name], scorer=fuzz.token_set_ratio, processor=utils.default_process)
    return [cases[at] for at in (-likeness[:, :-1].mean(1) - likeness[:, -1] / 2).argsort(kind="stable")]


def _title(path: str) -> str:
    return path.rpartition(".")[2].removesuffix("[]").replace("_", " ").capitalize()
