"""Loads the very models that a run evaluated, from whatever folder and with whatever settings it is applied."""

import json
import tempfile
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, Self

from evals.backends import Backend
from evals.backends.loader import BackendLoader
from evals.runs.stored import StoredRun
from evals.types.records import RunSet
from evals.types.sets import EvalSet, is_gguf
from evals.types.spec import Spec
from handler_core.errors import RequestError
from handler_core.models.fingerprints import LOCAL
from handler_core.models.info import ModelInfo


class RecordedModels:
    """Provides each set's model as the run recorded it. Use it in a `with` block, which frees the last model.

    The run's spec is only that of its last command, so it does not say where an earlier set's model is.
    """

    def __init__(self, run: StoredRun, spec: Spec, say: Callable[[str], None] = lambda text: None) -> None:
        """`spec` says how to run a model, such as on which cluster."""
        self._run, self._spec, self._say = run, spec, say
        self._loaders: dict[str, tuple[BackendLoader, EvalSet]] = {}
        self._profiles = tempfile.TemporaryDirectory()

    def target(self, eval_set: EvalSet) -> Hashable:
        return eval_set.name

    def is_server(self, eval_set: EvalSet) -> bool:
        return bool(self._run.set_named(eval_set.name).origin.endpoint)

    def check_exists(self, eval_set: EvalSet) -> None:
        loader, recorded = self._loader_of(eval_set.name)
        loader.check_exists(recorded)

    def is_unchanged(self, recorded: RunSet) -> bool:
        return False

    def open(self, eval_set: EvalSet) -> Backend:
        for name, (other, _) in self._loaders.items():
            if name != eval_set.name:
                other.close()
        loader, recorded = self._loader_of(eval_set.name)
        return loader.open(recorded)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for loader, _recorded in self._loaders.values():
            loader.close()
        self._profiles.cleanup()

    def _loader_of(self, name: str) -> tuple[BackendLoader, EvalSet]:
        if name not in self._loaders:
            recorded = self._run.set_named(name)
            own, options = self._on_server(recorded) if recorded.origin.endpoint else self._in_process(recorded)
            # The loader sends a key that names no host only where the run has one host, so it must know them all.
            helpers = filter(None, [self._run.spec.judge_set, self._run.spec.proposer_set])
            urls = [*(each.origin.endpoint for each in self._run.sets), *(each.endpoint for each in helpers)]
            servers = {url: {"endpoint": url} for url in urls if url}
            spec = Spec.of(options, {"sets": servers | {name: own}})
            self._loaders[name] = BackendLoader(spec, self._say), EvalSet.of(name, own)
        return self._loaders[name]

    def _on_server(self, recorded: RunSet) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the set's values and the loader's options."""
        assert recorded.info
        url, spec = recorded.origin.endpoint, self._spec
        own = {"endpoint": url, "model": recorded.info.model.rpartition(f" at {url}")[0] or None} | recorded.thinking
        return own, {"concurrency": (spec if "concurrency" in spec.model_fields_set else self._run.spec).concurrency}

    def _in_process(self, recorded: RunSet) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the set's values and the loader's options."""
        assert recorded.info
        info, origin = recorded.info, recorded.origin
        if recorded.was_never_saved:
            raise RequestError(f"The set {recorded.name} ran on weights in memory. Save them, and evaluate that.")
        if is_gguf(info.model):
            return {"model": info.model}, {"llama_cpp": self._spec.llama_cpp}

        def located(source: str) -> str:
            folder = origin.folders.get(source)
            return folder if folder and (Path(folder).is_dir() or not Path(source).is_dir()) else source

        if info.base:  # the recorded revision is the base's
            revision = self._run.spec.revision if info.model == self._run.spec.model else None
        else:
            revision = None if info.revision.startswith(LOCAL) else info.revision
        profile = Path(self._profiles.name, f"{len(self._loaders)}.json")
        profile.write_text(json.dumps(origin.profile), encoding="utf-8")
        options = self._spec.model_dump(include={"ray", "workers"}) | {
            "model": located(info.model),
            "revision": revision,
            "base": located(info.base) or None,
            "adapters": {name: located(path) for name, path in origin.adapters.items() if name == recorded.adapter},
            "profile": str(profile) if origin.profile else "default",
        }
        quantization = info.quantization if info.quantization in ("int8", "4bit") else "none"
        return {"dtype": info.dtype, "quantization": quantization}, options


def check_same_model(recorded: RunSet, loaded: ModelInfo) -> None:
    """Raise where a model differs from the one that was evaluated in anything that can change what it writes."""
    assert recorded.info

    def parts(info: ModelInfo) -> dict[str, object]:
        return {
            "weights": (info.revision, info.adapters.get(recorded.adapter)),
            "precision": (info.dtype, info.quantization),
            "chat template": info.template,
            "default parameters": info.defaults,
        }

    if changed := next((name for name, part in parts(recorded.info).items() if part != parts(loaded)[name]), None):
        raise RequestError(
            f"The model that is loaded differs in its {changed} from the one that the set {recorded.name} was "
            f"evaluated on ({recorded.info.model}, {recorded.info.precision}). Evaluate it first."
        )
