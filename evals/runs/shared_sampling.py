"""The sampling values that the sets of one run share, so that a comparison of models compares nothing else."""

from typing import Any

from evals.backends import Backend
from evals.types.records import RunSet
from handler_core.errors import RequestError
from handler_core.params import FILTERS, Params, merge, resolve

_SAMPLING = ("temperature", *FILTERS, "repetition_penalty", "presence_penalty", "frequency_penalty")
_NEUTRAL = Params().model_dump(include={*_SAMPLING})


def sampling_defaults(eval_set: RunSet | None) -> dict[str, Any]:
    """Return all that decides how a bare request to this set's model samples. Without a set, that is greedy."""
    layer = merge(eval_set.info.defaults, eval_set.unstated) if eval_set and eval_set.info else {}
    stated = {name: value for name, value in layer.items() if name in _SAMPLING}
    return _NEUTRAL | stated | {"do_sample": bool(layer.get("do_sample"))}


def unstated_values(eval_set: RunSet, shared: dict[str, Any], backend: Backend) -> dict[str, Any]:
    """Return what the set must be told to sample as `shared` says. A server is told whatever it takes."""
    if not eval_set.uses_model:
        return {}
    if eval_set.origin.endpoint:
        return {name: value for name, value in shared.items() if takes(backend, {name: value})}
    return {} if sampling_defaults(eval_set) == shared else shared


def takes(backend: Backend, parameters: dict[str, Any]) -> bool:
    try:
        backend.check(parameters)
    except RequestError:
        return False
    return True


def samples_as(recorded: RunSet, shared: dict[str, Any]) -> bool:
    """Whether a set's stored outputs can stand beside those that are sampled as `shared` says."""
    if recorded.origin.endpoint and not recorded.unstated:
        return resolve(recorded.parameters).greedy or "temperature" in recorded.parameters
    return not recorded.origin.endpoint or recorded.unstated.items() <= shared.items()
