"""A GGUF file as a set's model, through a llama-server that we start and stop."""

import hashlib
import json
import math
import re
import threading
from collections.abc import Generator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from evals.backends.endpoint import EndpointBackend
from evals.backends.llama_cpp import SERVER, LlamaServer, command_of
from evals.types.outputs import Generated
from evals.types.records import Origin
from evals.types.tasks import Task
from handler_core.errors import LoadError, RequestError
from handler_core.models.info import ModelInfo
from handler_core.params import resolve

_LEAST_CONTEXT = 2048
_SLOTS, _POOL = 4, 32768  # requests at one time, as far as their contexts fit into so many tokens
_MEASURED = 8  # of the longest prompts
_MARKS = 16  # tokens that a template may put around a message
_SHARD = re.compile(r"-\d{5}(?=-of-\d{5}\.gguf$)")


def check_gguf(file: Path, llama_cpp: str | None) -> None:
    if not file.is_file():
        raise LoadError(f"{file} is no file. Download a GGUF first, such as with `hf download`.")
    command_of(SERVER, llama_cpp)


class GgufBackend:
    def __init__(self, file: Path, llama_cpp: str | None) -> None:
        check_gguf(file, llama_cpp)
        self._file, self._llama_cpp = file, llama_cpp
        self._start(_LEAST_CONTEXT)
        self._template = str(self._server.connection.probe("/props").get("chat_template", ""))
        shards = sorted(
            path for path in file.parent.iterdir() if _SHARD.sub("", path.name) == _SHARD.sub("", file.name)
        )
        self.info = ModelInfo(
            model=str(file),
            revision="".join(_digest(shard, shard.stat().st_size, shard.stat().st_ctime_ns) for shard in shards),
            dtype="GGUF",
            template="the file's",
            context=self._server.connection.probe("models")["data"][0]["meta"]["n_ctx_train"],
            weight_bytes=sum(shard.stat().st_size for shard in shards),
            defaults={"do_sample": False},
        )
        self.origin = Origin()

    def check(self, parameters: dict[str, Any]) -> None:
        self._endpoint.check(parameters)

    def generate(self, tasks: Sequence[Task], stop: threading.Event) -> Generator[tuple[Task, Generated]]:
        if any(task.continuations for task in tasks):
            raise RequestError("loss and choice_logprob need the model itself, and not a GGUF file", "scorer")
        if (needed := self._context_for(tasks)) > self._context:
            self.close()
            self._start(needed)
        yield from self._endpoint.generate(tasks, stop)

    def close(self) -> None:
        self._server.close()

    def _start(self, context: int) -> None:
        slots = max(1, min(_SLOTS, _POOL // context))
        self._server = LlamaServer(self._file, self._llama_cpp, ["--jinja", "-np", slots, "-c", slots * context])
        self._endpoint, self._context = EndpointBackend(self._server.connection, concurrency=slots), context

    def _context_for(self, tasks: Sequence[Task]) -> int:
        """Return a context that holds each task with its replies. The model's whole context could take gigabytes."""
        texts = [
            (task.prompt if isinstance(task.prompt, str) else json.dumps(vars(task.prompt), ensure_ascii=False))
            + "".join(task.follow_ups)
            for task in tasks
        ]
        longest = sorted(texts, key=lambda text: len(text.encode()))[-_MEASURED:]
        prompt = max(map(self._tokens_in, longest), default=0) + self._tokens_in(self._template)  # it may hold examples
        replies = ((resolve(task.parameters).max_new_tokens + _MARKS) * (len(task.follow_ups) + 1) for task in tasks)
        return int(min(self.info.context, 2 ** math.ceil(math.log2(1.2 * prompt + max(replies, default=1)))))

    def _tokens_in(self, text: str) -> int:
        return len(self._server.connection.post("/tokenize", {"content": text})["tokens"])


@cache
def _digest(file: Path, *stamps: int) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()[:16]
