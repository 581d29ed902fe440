"""Which outputs a run consists of, the key of each, and the order in which to make them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from evals.datasets.cells import as_prose
from evals.datasets.conversations import answer_of, is_message
from evals.datasets.paths import value_at
from evals.runs.constraints import constraint_for_row
from evals.scorers import Sample
from evals.types.cases import Case, digest
from evals.types.notes import Note
from evals.types.outputs import Generated, Output, Place
from evals.types.records import RunSet
from evals.types.sets import EvalSet
from evals.types.tasks import Task
from handler_core.errors import RequestError
from handler_core.params import BASE, FILTERS, MAX_SEED, merge, resolve
from handler_core.prompts import NO_TEMPLATE, Chat
from handler_core.prompts.recipe import Recipe

_CASES_PER_BLOCK = 32
_PREFIX_CHARACTERS = 300


@dataclass(frozen=True)
class PlannedOutput:
    """An output that the run should have. Outputs whose tasks have one key share the work."""

    case: Case
    case_key: str  # its fingerprint
    set: RunSet
    repeat: int
    task: Task
    room: int | None = None

    @property
    def place(self) -> Place:
        return self.case.id, self.set.name, self.repeat

    def with_room(self, room: int, run_seed: int) -> "PlannedOutput":
        """Return the same output under a higher token limit."""
        *_, task = _tasks(self.case, self.set, self.set.recipe, self.repeat + 1, run_seed, room)
        return replace(self, task=task, room=room)

    def with_result(self, generated: Generated) -> Sample:
        place = {"case_id": self.case.id, "case_key": self.case_key, "set": self.set.name, "repeat": self.repeat}
        identity = {"key": self.task.key, "seed": self.task.parameters["seed"], "room": self.room}
        return Sample(Output.model_validate(dict(generated) | place | identity), self.case, self.set)


def check_template(eval_set: RunSet, cases: list[Case]) -> list[Note]:
    """Notes on a model without a chat template, which takes only a lone question, as raw text."""
    assert eval_set.info
    chats = [case for case in cases if (eval_set.mode or case.input.mode) == "chat"]
    if eval_set.has_chat_template or not chats:
        return []
    for case in chats:
        if case.follow_ups or sum(message["role"] != "system" for message in case.messages or ()) > 1:
            raise RequestError(f"is a conversation. {NO_TEMPLATE}", f"case {case.id}")
    return [Note(f"{eval_set.info.model} has no chat template, so the prompts were sent as raw text.")]


def planned_outputs(cases: list[Case], sets: list[RunSet], repeats: int, seed: int) -> Iterator[PlannedOutput]:
    """Yield the outputs in the order of work.

    A case's outputs lie together, and a batch holds few adapters, since each is a pass.
    """
    by_weights: dict[object, list[tuple[RunSet, Recipe]]] = {}
    for eval_set in sets:
        weights = eval_set.parameters.get("adapter"), eval_set.parameters.get("adapter_scale")
        by_weights.setdefault(weights, []).append((eval_set, eval_set.recipe))
    by_prefix: dict[str, list[Case]] = {}
    for case in cases:
        by_prefix.setdefault(case.transcript[:_PREFIX_CHARACTERS], []).append(case)
    keyed = [(case, case.fingerprint) for neighbours in by_prefix.values() for case in neighbours]
    for start in range(0, len(keyed), _CASES_PER_BLOCK):
        for group in by_weights.values():
            for (case, case_key), (eval_set, recipe) in product(keyed[start : start + _CASES_PER_BLOCK], group):
                for repeat, task in enumerate(_tasks(case, eval_set, recipe, repeats, seed)):
                    yield PlannedOutput(case, case_key, eval_set, repeat, task)


def parameters_of(case: Case, eval_set: RunSet) -> dict[str, Any]:
    return merge(eval_set.unstated, case.parameters, eval_set.parameters, constraint_for_row(eval_set, case))


def has_stated_limit(case: Case, eval_set: RunSet) -> bool:
    """Whether the user has said where this reply is cut off."""
    layers = case.parameters, eval_set.parameters, eval_set.origin.profile.get("parameters", {})
    return any(layer.get(name) for layer in layers for name in ("max_new_tokens", "max_length", "ignore_eos"))


def _tasks(
    case: Case, eval_set: RunSet, recipe: Recipe, repeats: int, run_seed: int, room: int | None = None
) -> Iterator[Task]:
    """Yield one task for each repeat. Keys are the same in every format, so a stored output is found again."""
    model = eval_set.info
    assert model
    if eval_set.replies:
        value = value_at(case.columns, eval_set.replies)
        if isinstance(value, list) and value and all(map(is_message, value)):  # as in conversational DPO data
            value = value[-1]
        text = None if value is None else answer_of(value) if is_message(value) else as_prose(value)
        yield from [Task(digest("replies", text), case.id, "", {"seed": 0}, stored_reply=text)] * repeats
        return
    parameters = parameters_of(case, eval_set) | {"n": 1} | ({"max_new_tokens": room} if room else {})
    unstated = frozenset({*parameters, "seed"} - {*case.parameters, *eval_set.parameters, *eval_set.constraint})
    params = resolve(model.defaults, parameters)
    adapter = params.adapter or model.default_adapter or BASE
    without_effect = {"seed", "adapter", "logprobs"}
    if params.greedy:
        without_effect.update(FILTERS)
    if adapter == BASE:
        without_effect.add("adapter_scale")
    # Where the model's defaults are unknown, as on a server, a stated neutral value differs from none.
    stated = {*params.changed(), *([] if model.defaults else parameters)}
    decisive = params.model_dump(mode="json", include=stated - without_effect)
    try:
        prompt = case.to_send(recipe)
    except RequestError as error:
        raise error.within(f"case {case.id}") from None
    follow_ups = tuple(turn.content for turn in case.follow_ups)
    weights = (model.model, model.revision, model.precision, model.template, model.adapters.get(adapter, adapter))
    if isinstance(prompt, Chat):
        applies = {"reasoning": True, "calls": prompt.tools, "answer": prompt.prefill or params.is_constrained}
        decisive |= {f"format of {part}": how for part, how in eval_set.turn_format.items() if applies[part]}
    work = digest(weights, prompt if isinstance(prompt, str) else vars(prompt), follow_ups, decisive)
    for repeat in range(repeats):
        seed = _seed(case, eval_set, repeat, run_seed)
        key = work if params.greedy else digest(work, seed)
        yield Task(key, case.id, prompt, parameters | {"seed": seed}, follow_ups, unstated=unstated)


def _seed(case: Case, eval_set: EvalSet, repeat: int, run_seed: int) -> int:
    """The same in all sets, so that they differ by their recipes and not by luck, unless a set names its own."""
    if "seed" in case.parameters and "seed" not in eval_set.parameters:
        return int(case.parameters["seed"] + repeat) & MAX_SEED
    return int(digest(eval_set.parameters.get("seed", run_seed), case.seed_name or case.id, repeat), 16) % 2**31
