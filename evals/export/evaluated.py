"""The evaluated model, loaded again to explain a server's replies."""

import threading
from dataclasses import replace
from itertools import accumulate
from statistics import fmean
from typing import Any

from rapidfuzz.distance import Prefix

from evals.backends.local import LocalBackend
from evals.export.chat_templates import evaluated_text
from evals.export.contents import ExportSpec
from evals.export.weights import check_unchanged, settings_of
from evals.types.cases import Case
from evals.types.outputs import Generated
from evals.types.tasks import Task
from handler_core.core import Core
from handler_core.engine.types import Token
from handler_core.params import Params


class EvaluatedModel:
    def __init__(self, spec: ExportSpec) -> None:
        check_unchanged(spec)
        self._spec, self._core = spec, Core(settings_of(spec))
        self._parameters = {name: value for name, value in spec.parameters.items() if name != "adapter"}

    @property
    def has_base(self) -> bool:
        """Whether it has an adapter that can be switched off."""
        return bool(self._core.adapters.default) and not self._core.adapters.base_is_changed

    def prompt_text(self, case: Case) -> str:
        return evaluated_text(self._core.encoder(), case.to_send(self._spec.chosen.recipe), self._parameters)

    def replies(self, cases: list[Case], parameters: dict[str, Any]) -> list[Generated]:
        recipe, shared = self._spec.chosen.recipe, self._parameters
        tasks = [
            Task(case.id, case.id, case.to_send(recipe), shared | self._spec.parameters_of(case) | parameters)
            for case in cases
        ]
        found = {task.key: reply for task, reply in LocalBackend(self._core).generate(tasks, threading.Event())}
        return [found[case.id] for case in cases]

    def gap(self, case: Case, ours: Generated, served: Generated) -> float:
        """Measure how much likelier our token is than the served one where two replies part, in nats."""
        shared = Prefix.similarity(ours.text.strip(), served.text.strip())
        indent = ours.text[: len(ours.text) - len(ours.text.lstrip())]  # a server may have trimmed it
        logprobs = []
        for reply in (ours, served):
            tokens = self._scored(case, indent + reply.text.strip())
            ends = accumulate(len(token.text) for token in tokens)
            parting = [token for token, end in zip(tokens, ends, strict=True) if end > len(indent) + shared]
            logprobs.append((parting or tokens[-1:])[0].logprob or 0)
        return logprobs[0] - logprobs[1]

    def surprise(self, case: Case, reply: Generated) -> float:
        """Measure by how many nats a reply's tokens are less likely than the likeliest, on average."""
        tokens = self._scored(case, reply.text)[:-1]
        return fmean([token.alternatives[0].logprob - (token.logprob or 0) for token in tokens] or [0])

    def _scored(self, case: Case, text: str) -> list[Token]:
        prompt = case.to_send(self._spec.chosen.recipe)
        text += "\n" if isinstance(prompt, str) else ""
        request = self._core.prepare_scoring(prompt, text, self._parameters, ends_turn=True)
        return self._core.generate([replace(request, params=Params(logprobs=1))])[0].scored_prompt
