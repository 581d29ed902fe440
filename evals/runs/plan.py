"""Which outputs a run consists of, the key of each, and the order in which to make them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from evals.backends import Task
from evals.cases import Case, digest
from evals.runs.records import Generated, Output
from evals.sets import ParameterSet
from handler_core.errors import RequestError
from handler_core.model_info import ModelInfo
from handler_core.params import BASE, FILTERS, MAX_SEED, merge, resolve
from handler_core.prompts import NO_TEMPLATE

_CASES_PER_BLOCK = 32
_PREFIX_CHARACTERS = 300


@dataclass(frozen=True)
class Plan:
    source: str
    cases: list[Case]
    sets: list[ParameterSet]
    repeats: int = 1
    seed: int = 0
    notes: list[str] = field(default_factory=list)

    @property
    def size(self) -> int:
        return len(self.cases) * len(self.sets) * self.repeats


@dataclass(frozen=True)
class PlannedOutput:
    """One output that the run should have. Slots whose tasks have one key share the work."""

    case: Case
    set: ParameterSet
    repeat: int
    task: Task

    def with_result(self, generated: Generated) -> Output:
        place = {"case_id": self.case.id, "set": self.set.name, "repeat": self.repeat}
        return Output.model_validate(
            dict(generated) | place | {"key": self.task.key, "seed": self.task.parameters["seed"]}
        )


def adapt_to_model(model: ModelInfo, cases: list[Case]) -> tuple[list[Case], list[str]]:
    """A model without a chat template takes a lone question as raw text."""
    chats = [case for case in cases if case.messages is not None]
    if model.template or not chats:
        return cases, []
    for case in chats:
        if case.follow_ups or sum(message["role"] != "system" for message in case.messages or ()) > 1:
            raise RequestError(f"is a conversation. {NO_TEMPLATE}", f"case {case.id}")
    return [case.as_raw() for case in cases], ["The model has no chat template, so the prompts were sent as raw text."]


def planned_outputs(plan: Plan, model: ModelInfo) -> Iterator[PlannedOutput]:
    """In the order of work. A case's outputs lie together, and a batch holds few adapters, since each is a pass."""
    groups: dict[object, list[ParameterSet]] = {}
    for each in plan.sets:
        weights = each.parameters.get("adapter"), each.parameters.get("adapter_scale")
        groups.setdefault(weights, []).append(each)
    neighbours: dict[str, list[Case]] = {}
    for case in plan.cases:
        neighbours.setdefault(case.transcript[:_PREFIX_CHARACTERS], []).append(case)
    cases = [case for alike in neighbours.values() for case in alike]
    for start in range(0, len(cases), _CASES_PER_BLOCK):
        for sets in groups.values():
            for case in cases[start : start + _CASES_PER_BLOCK]:
                for each in sets:
                    yield from _plan_repeats(case, each, range(plan.repeats), plan.seed, model)


def parameters_of(case: Case, parameter_set: ParameterSet) -> dict[str, Any]:
    return merge(case.parameters, parameter_set.parameters)


def _plan_repeats(
    case: Case, parameter_set: ParameterSet, repeats: Sequence[int], seed: int, model: ModelInfo
) -> Iterator[PlannedOutput]:
    parameters = parameters_of(case, parameter_set) | {"n": 1}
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
    prompt = case.to_send(parameter_set.system)
    follow_ups = tuple(turn.content for turn in case.follow_ups)
    weights = (model.model, model.revision, model.dtype, model.template, model.adapters.get(adapter, adapter))
    work = digest(weights, prompt if isinstance(prompt, str) else vars(prompt), follow_ups, decisive)
    for repeat in repeats:
        own = _seed(case, parameter_set, repeat, seed)
        key = work if params.greedy else digest(work, own)
        yield PlannedOutput(case, parameter_set, repeat, Task(key, case.id, prompt, parameters | {"seed": own}, follow_ups))


def _seed(case: Case, parameter_set: ParameterSet, repeat: int, run_seed: int) -> int:
    """The same in all sets, so that they differ by their parameters and not by luck, unless a set names its own."""
    if "seed" in case.parameters and "seed" not in parameter_set.parameters:
        return int(case.parameters["seed"] + repeat) & MAX_SEED
    return int(digest(parameter_set.parameters.get("seed", run_seed), case.id, repeat), 16) % 2**31
