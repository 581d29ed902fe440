"""Tells whether a server still has the model whose replies a run has stored. A name is no evidence of that."""

import secrets
import threading
from dataclasses import replace

from rapidfuzz.distance import Prefix

from evals.backends import Backend
from evals.store.folder import RunFolder
from evals.types.outputs import OUTAGE, Generated
from evals.types.records import Server, ServerSample
from evals.types.tasks import Task
from handler_core.models.info import ModelInfo
from handler_core.params import resolve

_WEAKEST, _OTHERS = 3, 2  # samples of each adapter
_SAME_START = 200  # characters of an answer; later on, rounding parts even one model's replies
_SAME_LOGPROB = 0.15  # nats a token
_UNPROVEN = "is not shown to have the same model as before"


class ServerLog:
    """Gives each server a revision, which stays for as long as its digest or its sampled replies do."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self.known = folder.servers()
        self._identified: dict[str, ModelInfo] = {}
        self._was_interrupted = _is_interrupted(folder)

    def identified(self, backend: Backend) -> ModelInfo:
        """Return the backend's info, with the revision under which its outputs are stored."""
        info, digest = backend.info, backend.origin.digest
        if not backend.origin.endpoint:
            return info
        if info.model not in self._identified:
            earlier = self.known.get(info.model)
            doubt = self._doubt(backend, earlier) if earlier else ""
            if earlier and not doubt:
                earlier.digest = digest
            else:
                self.known[info.model] = Server(revision=digest or secrets.token_hex(6), digest=digest)
            said = (
                [f"{info.model} {doubt}, so none of its replies was reused. spare.jsonl keeps them."] if doubt else []
            )
            revision = self.known[info.model].revision
            self._identified[info.model] = replace(info, revision=revision, warnings=[*info.warnings, *said])
        return self._identified[info.model]

    def has_changed(self, backend: Backend) -> bool:
        """Tell whether a server is shown to have another model than the one whose replies are stored."""
        earlier = self.known.get(backend.info.model)
        return earlier is not None and self._doubt(backend, earlier) not in ("", _UNPROVEN)

    def remember(self, info: ModelInfo | None, task: Task, generated: Generated, score: float = 1) -> None:
        """Keep the reply as a sample, if it is among the most telling of its server."""
        if not info or info.model not in self._identified or generated.error or task.follow_ups:
            return
        server = self.known[info.model]
        sample = ServerSample(
            key=task.key,
            prompt=task.prompt,
            parameters=task.parameters,
            unstated=task.unstated,
            reply=Generated.model_validate(dict(generated)),
            score=score,
        )
        by_adapter: dict[str | None, list[ServerSample]] = {}
        for each in [*(other for other in server.samples if other.key != task.key), sample]:
            by_adapter.setdefault(each.parameters.get("adapter"), []).append(each)
        server.samples = [kept for samples in by_adapter.values() for kept in _most_telling(samples)]
        new_warnings = [warning for warning in generated.warnings if warning not in server.warnings]
        server.warnings += new_warnings
        if new_warnings or any(kept is sample for kept in server.samples):
            self._folder.write_servers(self.known)

    def _doubt(self, backend: Backend, earlier: Server) -> str:
        """Say why the server may have changed, or nothing where its replies can be reused."""
        if earlier.digest and backend.origin.digest:
            return "" if earlier.digest == backend.origin.digest else "has another model than before"
        now = _ask(backend, earlier.samples)
        differing = [
            sample for sample in earlier.samples if sample.key in now and not _agree(sample.reply, now[sample.key])
        ]
        # A reply shows nothing if it differs only late, or each time that it is asked for.
        again = _ask(backend, [sample for sample in differing if not _part_late(sample.reply, now[sample.key])])
        if any(_agree(now[key], reply) or _part_late(now[key], reply) for key, reply in again.items()):
            return "answers otherwise than before"
        has_evidence = len(now) > len(differing)
        return "" if has_evidence or self._was_interrupted else _UNPROVEN


def _is_interrupted(folder: RunFolder) -> bool:
    """An outage interrupts a run too. A row that the server refuses does not, since that would never end."""
    manifest = folder.manifest() if folder.exists else None
    if manifest and manifest.state.open_phases:
        return True
    has_server = manifest and any(eval_set.origin.endpoint for eval_set in manifest.sets)
    return bool(has_server) and any(output.finish_reason == OUTAGE for output in folder.outputs())


def _most_telling(samples: list[ServerSample]) -> list[ServerSample]:
    """Choose the replies that a new training would change first, some others, and that to the longest prompt."""
    samples = [sample for sample in samples if resolve(sample.parameters).greedy] or samples
    weakest = sorted(samples, key=lambda sample: (sample.score, sample.reply.confidence or 1, sample.key))[:_WEAKEST]
    others = sorted((sample for sample in samples if sample not in weakest), key=lambda sample: sample.key)[:_OTHERS]
    longest = max(samples, key=lambda sample: sample.reply.prompt_tokens)
    return [*{sample.key: sample for sample in [*weakest, *others, longest]}.values()]


def _ask(backend: Backend, samples: list[ServerSample]) -> dict[str, Generated]:
    tasks = [
        Task(sample.key, sample.key, sample.prompt, sample.parameters, unstated=sample.unstated) for sample in samples
    ]
    return {task.key: reply for task, reply in backend.generate(tasks, threading.Event()) if not reply.error}


def _agree(one: Generated, other: Generated) -> bool:
    if one.mean_logprob is None or other.mean_logprob is None:
        return one.text == other.text
    return one.text == other.text and abs(one.mean_logprob - other.mean_logprob) <= _SAME_LOGPROB


def _part_late(one: Generated, other: Generated) -> bool:
    """Tell whether two replies start alike for long, and differ no more in their answers than rounding would."""
    answers = one.turns[-1].answer, other.turns[-1].answer
    have_same_answer = answers[0] == answers[1] or Prefix.similarity(*answers) >= _SAME_START
    return one.text != other.text and Prefix.similarity(one.text, other.text) >= _SAME_START and have_same_answer
