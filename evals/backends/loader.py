"""Loads the models and reaches the servers that a spec names, one at a time."""

import gc
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from evals.backends import Backend
from evals.backends.cluster import RayBackend
from evals.backends.endpoint import EndpointBackend
from evals.backends.gguf import GgufBackend, check_gguf
from evals.backends.http import Connection, parse_url
from evals.types.records import RunSet
from evals.types.sets import EvalSet, is_gguf
from evals.types.spec import Spec
from handler_core.errors import RequestError
from handler_core.models.adapter_files import is_adapter
from handler_core.models.fingerprints import model_fingerprint
from handler_core.params import BASE
from handler_core.profiles import load_profile
from handler_core.settings import Settings

if TYPE_CHECKING:
    from handler_core.models.loading import Loaded


class Target(NamedTuple):
    model: str | None
    endpoint: str | None = None
    with_adapters: bool = False
    dtype: str | None = None
    quantization: str | None = None
    thinking: tuple[tuple[str, Any], ...] = ()


class BackendLoader:
    """Use it in a `with` block, which frees the last model."""

    def __init__(
        self,
        spec: Spec,
        say: Callable[[str], None] = lambda text: None,
        borrow: "Callable[[Settings], tuple[Settings, Loaded]] | None" = None,
    ) -> None:
        """`borrow` gives the spec's own model, where that is in memory."""
        self._spec, self._say, self._borrow = spec, say, borrow
        self._settings = spec.settings()
        self._open: tuple[Target, Backend] | None = None
        targets = [
            self.target(eval_set) for eval_set in [*spec.all_sets, spec.judge_set, spec.proposer_set] if eval_set
        ]
        self._hosts = {parse_url(target.endpoint).host for target in targets if target.endpoint}
        unused = [
            name
            for name in ("ray", "adapters", "dtype", "quantization", "revision", "base", "draft")
            if getattr(spec, name)
        ]
        if unused and all(target.endpoint for target in targets):
            raise RequestError(f"the server has loaded its model; leave out {', '.join(unused)}", "endpoint")
        if spec.workers and not spec.ray:
            say("Without ray, workers has no effect: one process generates everything.")

    def target(self, eval_set: EvalSet) -> Target:
        spec, default = self._spec, self._settings.model
        if endpoint := spec.endpoint if eval_set.endpoint is None else eval_set.endpoint:
            if eval_set.dtype or eval_set.quantization:
                raise RequestError(
                    "the server has loaded its model; leave out dtype and quantization", f"set {eval_set.name!r}"
                )
            model = eval_set.model or (spec.model if endpoint == spec.endpoint else None)
            return Target(model, endpoint, thinking=(*eval_set.thinking.items(),))
        eval_set.refuse_thinking()
        # The named adapters belong to the run's own model, and another gets them only where a set asks for one.
        model = eval_set.model or default
        if is_gguf(model):
            if eval_set.dtype or eval_set.quantization:
                raise RequestError(
                    "a GGUF file has its own type; leave out dtype and quantization", f"set {eval_set.name!r}"
                )
            return Target(model)
        with_adapters = model == default or eval_set.parameters.get("adapter", BASE) != BASE
        quantization = None if eval_set.quantization == "none" else eval_set.quantization or self._settings.quantization
        return Target(model, None, with_adapters, eval_set.dtype or self._settings.dtype, quantization)

    def is_server(self, eval_set: EvalSet) -> bool:
        return bool(self.target(eval_set).endpoint)

    def check_exists(self, eval_set: EvalSet) -> None:
        target = self.target(eval_set)
        if target.endpoint:
            self._load(target).close()
        elif is_gguf(target.model):
            check_gguf(Path(target.model or ""), self._settings.llama_cpp)
        elif not (self._spec.ray or self._is_borrowed(target)):  # under Ray the model may be on the nodes alone
            from handler_core.models.sources import check_exists

            settings = self._settings_of(target)
            check_exists(settings.model, settings.revision)

    def is_unchanged(self, recorded: RunSet) -> bool:
        """Known only of a full model in a folder."""
        target, info = self.target(recorded), recorded.info
        if target.endpoint or self._spec.ray or not info or info.adapters or target.model != info.model:
            return False
        settings = self._settings_of(target)
        return (
            not settings.adapters
            and info.revision == model_fingerprint(Path(info.model))
            and (info.dtype, info.quantization) == (settings.dtype, settings.quantization or "")
            and info.exact_outliers == (info.quantization == "int8")
            and recorded.origin.profile == load_profile(settings.profile).model_dump(exclude_defaults=True)
        )

    def open(self, eval_set: EvalSet) -> Backend:
        target = self.target(eval_set)
        if not self._open or self._open[0] != target:
            self.close()
            self._open = target, self._load(target)
        return self._open[1]

    def close(self) -> None:
        if self._open:
            self._open[1].close()
            self._open = None
            gc.collect()  # a model's modules refer to each other

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _load(self, target: Target) -> Backend:
        spec = self._spec
        if target.endpoint:
            connection = Connection(target.endpoint, only_host=len(self._hosts) < 2)
            return EndpointBackend(connection, target.model, spec.concurrency, thinking=dict(target.thinking))
        self._say(f"Loading {target.model}")
        if is_gguf(target.model):
            return GgufBackend(Path(target.model or ""), self._settings.llama_cpp)
        if spec.ray:
            return RayBackend(spec.ray, self._settings_of(target), spec.workers)
        from evals.backends.local import LocalBackend  # these import torch, which takes seconds
        from handler_core.core import Core

        settings = self._settings_of(target)
        if not (self._borrow and self._is_borrowed(target)):
            return LocalBackend(Core(settings))
        if target != self.target(EvalSet(name="")):
            raise RequestError("a model in memory runs as it is; leave out dtype and quantization", "sets")
        return LocalBackend(Core(*self._borrow(settings)))

    def _is_borrowed(self, target: Target) -> bool:
        return bool(self._borrow) and target.model == self._settings.model

    def _settings_of(self, target: Target) -> Settings:
        changed: dict[str, Any] = {} if target.with_adapters else {"adapters": {}}
        changed |= {"dtype": target.dtype, "quantization": target.quantization}
        if target.model != self._settings.model:
            changed |= {"model": target.model, "revision": None, "draft": None}
            if not is_adapter(Path(target.model or "")):
                changed |= {"base": None, "base_revision": None}
        return self._settings.model_copy(update=changed)
