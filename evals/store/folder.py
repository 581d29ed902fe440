"""A run on disk. Outputs are appended as they finish, and every other change replaces all its files together.

Such a change writes each file as NAME.next, the manifest last. Once that one exists the change counts: readers prefer
the .next files, and the next writer finishes renaming them.
"""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO, Any, TypeVar

from filelock import FileLock, Timeout
from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError, create_model

from evals.store import migration
from evals.types.cases import Case
from evals.types.outputs import Output
from evals.types.records import FORMAT_VERSION, Judgement, Manifest, Review, Server, Tuning, Vote, reviewed
from handler_core.errors import HandlerError, RequestError
from handler_core.retrieval.index import Index

Record = TypeVar("Record")
_JSON_OBJECT = TypeAdapter(dict[str, Any])


_SERVERS = TypeAdapter(dict[str, Server])


class StorageError(HandlerError):
    """A run folder cannot be read or written."""


class FolderBusyError(StorageError):
    """Another writer holds a run folder."""


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest_file = path / "manifest.json"
        self.cases_file = path / "cases.jsonl"
        self.results_file = path / "results.jsonl"
        self.spare_file = path / "spare.jsonl"  # outputs that are not part of the run now, kept for reuse
        self.votes_file = path / "votes.jsonl"
        self.reviews_file = path / "reviews.jsonl"
        self.judgements_file = path / "judgements.jsonl"
        self.drift_file = path / "drift.npz"  # the base's distributions on the general set
        self.tuning_file = path / "tuning.json"
        self.tuning_cases_file = path / "tuning-cases.jsonl"  # all of them; cases.jsonl has those that were held back

        self.servers_file = path / "servers.json"
        self.applied_file = path / "applied.sqlite"  # the replies to other rows than the run's
        self.store_files = [file for file in vars(self).values() if file != path]
        self.report_file = path / "report.html"
        self.csv_file = path / "results.csv"
        self.preferences_file = path / "preferences.jsonl"

    @property
    def files(self) -> list[Path]:
        own = [*self.store_files, *self._index_files, *self.path.glob(f"{self.applied_file.name}-*")]  # SQLite's log
        return [*own, self.report_file, self.csv_file, self.preferences_file]

    @property
    def exists(self) -> bool:
        return self._current(self.manifest_file).is_file()

    def manifest(self) -> Manifest:
        if not self.exists:
            raise StorageError(f"{self.path.name} is not a run folder: it has no manifest.json.")
        try:
            fields = json.loads(self._current(self.manifest_file).read_bytes())
            if fields["format_version"] > FORMAT_VERSION:
                raise StorageError(f"{self.path.name} was written by a newer Handler Lab. Upgrade to open it.")
            manifest = Manifest.model_validate(migration.upgraded_manifest(fields, self._cases_in_file, self.outputs))
        except (ValueError, KeyError, TypeError):
            raise StorageError(f"{self.path.name}/manifest.json is damaged, or is not ours.") from None
        manifest.sets = [
            each.model_copy(update={"index": Index(self._index_file(each.index_digest))}) if each.index_digest else each
            for each in manifest.sets
        ]
        return manifest

    def cases(self, *, with_searched: bool = False) -> list[Case]:
        """Read the cases, and apply the reviews. `with_searched` adds those that a tuning did not hold back."""
        return reviewed(self._cases_in_file(with_searched), self.reviews())

    def outputs(self) -> list[Output]:
        """A reply that was given more room has two lines, of which the last counts."""
        outputs = _read(self._current(self.results_file), _output)
        return [*{output.place: output for output in outputs}.values()]

    def spare_outputs(self) -> list[Output]:
        return list(_read(self._current(self.spare_file), _output))

    def votes(self) -> list[Vote]:
        lines = migration.upgraded_votes([*_read(self.votes_file, _fields_of(Vote))], self._run)
        return [*map(Vote.model_validate, lines)]

    def reviews(self) -> list[Review]:
        return [Review.model_validate(line) for line in self._review_lines() if "identity" in line]

    def tuning(self) -> Tuning | None:
        with suppress(OSError, ValueError):
            return Tuning.model_validate(
                migration.upgraded_tuning(_JSON_OBJECT.validate_json(self.tuning_file.read_bytes()))
            )
        return None

    def judgements(self) -> list[Judgement]:
        return list(_read(self.judgements_file, Judgement.model_validate_json))

    def servers(self) -> dict[str, Server]:
        try:
            return _SERVERS.validate_json(self.servers_file.read_bytes())
        except (OSError, ValidationError):
            has_server = self.exists and any(eval_set.origin.endpoint for eval_set in self.manifest().sets)
            return migration.servers_in(self.manifest(), self.cases(), self.outputs()) if has_server else {}

    def write_servers(self, servers: dict[str, Server]) -> None:
        self.replace(self.servers_file, [_SERVERS.dump_json(servers, indent=2).decode(), "\n"])

    def move_to(self, target: "RunFolder") -> None:
        """Move the run's own files, and no other that lies beside them."""
        with self.locked(), explained(target.path):
            target.path.mkdir()
            for file in filter(Path.exists, self.files):
                file.rename(target.path / file.name)

    def delete(self) -> None:
        """Remove the run's own files, and the folder unless it holds others."""
        with self.locked(), explained(self.path):
            for file in (*self.files, self.path / ".lock"):
                file.unlink(missing_ok=True)
            if not any(self.path.iterdir()):
                self.path.rmdir()

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The right to write. The system takes it back from a process that is killed."""
        if self.exists:
            self.manifest()
        elif taken := [file.name for file in self.files if file.exists()]:
            raise StorageError(
                f"{self.path.resolve().name} is not a run folder, and its {taken[0]} would be overwritten. "
                "Choose another folder."
            )
        lock = FileLock(self.path / ".lock", timeout=0)
        with explained(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire()
            except Timeout:
                raise FolderBusyError(
                    f"Another run is writing to {self.path.name}. Wait, or choose another folder."
                ) from None
        try:
            self._finish_commit()
            if (lines := self._review_lines()) != [
                *_read(self.reviews_file, _fields_of(Review))
            ]:  # before the rows change
                self.replace(self.reviews_file, (json.dumps(line) + "\n" for line in lines))
            yield
        finally:
            lock.release()

    def commit(self, manifest: Manifest, cases: list[Case], outputs: Iterable[Output], spare: Iterable[Output]) -> None:
        """Afterwards the folder holds all of these, or else all that it held before."""
        indexes = {self._index_file(each.index_digest): each.index for each in manifest.sets if each.index}
        for file, index in indexes.items():
            if not file.exists():
                with self._drafted(file, "wb") as opened:
                    index.save(opened)
        try:
            if (lines := list(map(as_line, spare))) or self.spare_file.exists():
                self.replace(_next(self.spare_file), lines)
            self.replace(_next(self.cases_file), map(case_line, cases))
            self.replace(_next(self.results_file), map(as_line, outputs))
            self.replace(_next(self.manifest_file), _manifest_lines(manifest))
        finally:
            self._finish_commit()
        for file in {*self._index_files} - indexes.keys():
            file.unlink()

    def update_manifest(self, manifest: Manifest) -> None:
        """Replace the manifest, for a change that leaves the cases and the outputs as they are."""
        self._finish_commit()
        self.replace(self.manifest_file, _manifest_lines(manifest))

    def replace(self, file: Path, lines: Iterable[str]) -> None:
        with self._drafted(file, "w", encoding="utf-8", newline="\n") as opened:
            opened.writelines(lines)

    @contextmanager
    def _drafted(self, file: Path, mode: str, **options: Any) -> Iterator[IO[Any]]:
        """Open a draft, which takes the file's place once it is whole."""
        draft = file.with_suffix(".draft")
        with explained(self.path):
            try:
                with draft.open(mode, **options) as opened:
                    yield opened
                    opened.flush()
                    os.fsync(opened.fileno())
                draft.replace(file)
            finally:
                draft.unlink(missing_ok=True)

    def append(self, file: Path, record: BaseModel) -> None:
        with explained(self.path), file.open("a+b") as opened:
            if size := opened.tell():
                opened.seek(size - 1)
                if opened.read(1) != b"\n":
                    opened.seek(0)
                    whole, newline, last = opened.read().rpartition(b"\n")
                    if _is_json(last):
                        opened.write(b"\n")
                    else:  # half a line, which a kill or a full disk left
                        opened.truncate(len(whole + newline))
            opened.write(as_line(record).encode())

    def _cases_in_file(self, with_searched: bool) -> list[Case]:
        has_searched = with_searched and self.tuning_cases_file.exists()
        return [
            *_read(self.tuning_cases_file if has_searched else self._current(self.cases_file), Case.model_validate_json)
        ]

    def _run(self) -> tuple[Manifest, list[Case]]:
        manifest = self.manifest()
        return manifest, self._cases_in_file(manifest.spec.tune)

    def _review_lines(self) -> list[dict[str, Any]]:
        return migration.upgraded_reviews([*_read(self.reviews_file, _fields_of(Review))], self._run)

    def _index_file(self, digest: str) -> Path:
        return self.path / f"index-{digest}.npz"

    @property
    def _index_files(self) -> list[Path]:
        return sorted(self.path.glob(self._index_file("[0-9a-f]" * 24).name))

    def _current(self, file: Path) -> Path:
        is_pending = _next(self.manifest_file).exists() and _next(file).exists()
        return _next(file) if is_pending else file

    def _finish_commit(self) -> None:
        """Complete a change that counts, or remove what is left of one that does not."""
        counts = _next(self.manifest_file).exists()
        with explained(self.path):
            for file in (self.spare_file, self.cases_file, self.results_file, self.manifest_file):
                if counts and _next(file).exists():
                    _next(file).replace(file)
                _next(file).unlink(missing_ok=True)


def _next(file: Path) -> Path:
    return file.with_name(f"{file.name}.next")


def _manifest_lines(manifest: Manifest) -> list[str]:
    fields = manifest.model_dump() | {"format_version": FORMAT_VERSION}
    return [json.dumps(fields, indent=2, default=str), "\n"]


@cache
def _fields_of(record: type[BaseModel]) -> Callable[[bytes], dict[str, Any]]:
    """Return a reader of lines that checks the fields which they have. Earlier formats lack some."""
    types: dict[str, Any] = {
        name: (field.annotation | None, None) for name, field in record.model_fields.items() if field.annotation
    }
    types["case_id"] = (str, ...)
    lenient = create_model(record.__name__, __config__=ConfigDict(extra="allow"), **types)
    return lambda line: lenient.model_validate_json(line).model_dump(mode="json", exclude_unset=True)


def _output(line: bytes) -> Output:
    return Output.model_validate(migration.upgraded_output(_JSON_OBJECT.validate_json(line)))


def _is_json(line: bytes) -> bool:
    try:
        json.loads(line)
    except ValueError:
        return False
    return True


@contextmanager
def explained(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = f"Cannot write to {folder.resolve().name}: {error.strerror}."
        raise StorageError(f"{cause} What was finished is kept; run again to go on.") from None


def case_line(case: Case) -> str:
    return json.dumps(case.as_in_file.as_json(with_columns=True)) + "\n"


def as_line(record: BaseModel) -> str:
    # ASCII, so that no reader can take a U+2028 for the end of the line.
    fields: dict[str, Any] = record.model_dump(mode="json")
    first = {name: fields[name] for name in ("case_id", "set", "repeat") if name in fields}
    return json.dumps(first | fields, allow_nan=False) + "\n"


def _read(file: Path, parse: Callable[[bytes], Record]) -> Iterator[Record]:
    if not file.exists():
        return
    with file.open("rb") as opened:
        for number, line in enumerate(opened, 1):
            try:
                if line.strip():
                    yield parse(line)
            except (ValidationError, TypeError, AttributeError) as error:
                if line.endswith(b"\n"):  # otherwise it is being written, or a kill cut it short
                    cause = (
                        RequestError.from_validation(error) if isinstance(error, ValidationError) else "a wrong type"
                    )
                    raise StorageError(f"{file.name}, line {number}, is damaged ({cause}). Remove that line.") from None
