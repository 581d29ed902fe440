"""A list that lies on disk, so that memory does not grow with the user's file."""

import pickle
import tempfile
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Generic, TypeVar

from evals.store.folder import explained

Item = TypeVar("Item")


class Spool(Generic[Item]):
    """Fill it first, and then read it, as often as needed. Its file has no name, so only this process can reach it."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115  It lives until `close`.
        self._folder, self._count = Path(tempfile.gettempdir()), 0

    def append(self, item: Item) -> None:
        with explained(self._folder):
            pickle.dump(item, self._file)
        self._count += 1

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Item]:
        self._file.seek(0)
        return (pickle.load(self._file) for _ in range(self._count))

    def close(self) -> None:
        self._file.close()


def batches(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    remaining = iter(items)
    return iter(lambda: [*islice(remaining, size)], [])
