"""The handler of the set `no_llm`, which answers from an index and loads no language model."""

from pathlib import Path
from typing import Any

from handler_core.profiles import load_profile
from handler_core.prompts import last_text
from handler_core.retrieval.index import INDEX_FILE, Index
from handler_core.serving.handler_requests import read_inputs
from handler_core.settings import Settings


class IndexHandler:
    """Answers the requests of `EndpointHandler` from an index. Decoding parameters have no effect."""

    def __init__(self, folder: Path) -> None:
        self._profile, self._index = load_profile(str(folder / "profile.json")), Index(folder / INDEX_FILE)
        self._limits = Settings.read()

    def __call__(self, request: Any) -> list[dict[str, Any]]:
        texts = [last_text(given.prompt) for given in read_inputs(request, self._profile, self._limits)]
        threshold = self._profile.abstain_below
        return [
            {"generated_text": text, "confidence": confidence}
            | ({} if threshold is None else {"abstain": confidence < threshold})
            for text, confidence in self._index.answers(texts)
        ]
