"""Tables with a header: CSV, TSV and xlsx."""

import datetime
import importlib.util
import io
import re
import zipfile
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from evals.datasets.options import ReadOptions
from evals.datasets.splits import rows_of_split
from evals.datasets.text import Rows
from evals.types.notes import Note
from handler_core.errors import RequestError
from handler_core.prompts.fields import field_name
from handler_core.settings import Limits
from handler_core.wording import Hint, list_names

SEPARATORS = ",;\t|"
ROWS_ABOVE_HEADER = 20
_NAMES_OFFERED = 6


def _own_csv() -> Any:
    """Load a private copy of the reader. Its limit on a cell's size is global, and ours are stated elsewhere."""
    spec = importlib.util.find_spec("_csv")
    assert spec and spec.loader
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    module.field_size_limit(2**31 - 1)
    return module


csv = _own_csv()


class UnknownHeaderError(RequestError):
    """A table has no row with a name that we know. `cells` are those of the likeliest header."""

    cells: Sequence[str] = ()


def top_rows(text: str) -> dict[str, list[list[str]]]:
    """Return the first rows of the file, split by each candidate separator."""
    lines, tables = io.StringIO(text), {}
    for separator in SEPARATORS:
        lines.seek(0)
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        tables[separator] = list(islice(reader, ROWS_ABOVE_HEADER))
    return tables


def find_header(text: str, names: Collection[str], usual: str) -> tuple[str, int] | None:
    """The separator, and how many rows stand above the header."""
    candidates = []
    for separator, rows in top_rows(text).items():
        if (above := header_position(rows, names)) is not None:
            rank = (_filled(rows[above]), len(rows[above]), -above, separator == usual)
            candidates.append((rank, (separator, above)))
    return max(candidates)[1] if candidates else None


def no_header(name: str, tables: Iterable[list[list[str]]], names: Collection[str]) -> UnknownHeaderError:
    """`tables` are the top rows under each separator, or of each sheet."""
    cells = [cell.strip() for cell in _likely_header(tables) if cell.strip()]
    could_be_names = 1 < len(cells) <= _NAMES_OFFERED and all(len(cell) < 30 for cell in cells)
    error = UnknownHeaderError(
        f"Which column of {name} is the prompt? "
        f"It has no header with a name such as {', '.join([*dict.fromkeys(names)][:3])}. "
        f"Its table starts with {' | '.join(cells)[:100]!r}.",
        hint=Hint(
            "If that is its header, name the prompt's column",
            "prompt_field",
            tuple(cells) if could_be_names else (None,),
            otherwise=Hint("If it has none, name its columns", "columns", ("question,answer",)),
        ),
    )
    error.cells = cells
    return error


def _likely_header(tables: Iterable[list[list[str]]]) -> list[str]:
    """Pick the first row of full width, under the separator that gives the most cells. A title is narrower."""
    candidates = []
    for rows in tables:
        for width, count in Counter(filter(None, map(_filled, rows))).most_common(1):
            candidates.append((count * (width - 1), next(cells for cells in rows if _filled(cells) >= width)))
    return max(candidates, key=lambda candidate: candidate[0])[1] if candidates else []


def looks_like_a_quiz(lines: list[str]) -> bool:
    """Every line has the same several cells, of which the last is a letter or a digit."""
    for separator in SEPARATORS:
        rows = list(csv.reader(lines[:ROWS_ABOVE_HEADER], delimiter=separator))
        if len({len(row) for row in rows}) == 1 and all(
            len(row) > 3 and re.fullmatch(r" ?[A-J\d]", row[-1]) for row in rows
        ):
            return True
    return False


def csv_rows(text: str, separator: str, above: int) -> Rows:
    lines = io.StringIO(text).readlines()
    # A header typed as `a, b` says that the space belongs to the separator. Otherwise it belongs to the prompt.
    spaced = f"{separator} " in lines[min(above, len(lines) - 1)]
    return _under_header(
        islice(records_in(lines, separator, spaced), above, None), f"; quote text that holds {separator!r}"
    )


def headless_rows(text: str, columns: list[str], notes: list[Note]) -> Rows:
    """The separator is the one that gives the most rows as many cells as there are columns.

    Of several, it is the rarest in prose.
    """
    lines = io.StringIO(text).readlines()

    def fitting_rows(separator: str) -> int:
        records = islice(records_in(lines, separator, False), ROWS_ABOVE_HEADER)
        return sum(isinstance(cells, list) and _filled(cells) == len(columns) for _, cells in records)

    separator = max("\t|;,", key=fitting_rows)
    is_spaced = all(f"{separator} " in line for line in lines[:ROWS_ABOVE_HEADER] if separator in line)
    return _under_columns(records_in(lines, separator, is_spaced), columns, notes)


def _under_columns(records: Iterable[tuple[int, Any]], columns: list[str], notes: list[Note]) -> Rows:
    first = list(islice(records := iter(records), ROWS_ABOVE_HEADER))
    widths = [_filled(cells) if isinstance(cells, list) else len(columns) for _, cells in first]
    start = next((at for at, width in enumerate(widths) if width > 1), 0)
    if titles := [cell for _, cells in first[:start] for cell in cells if cell.strip()]:
        notes.append(Note(f"Left out as titles above the rows: {list_names(titles)}."))
    for number, (line, row) in enumerate(_under_header(chain([(0, columns)], first[start:], records), "")):
        if number == 0 and isinstance(row, dict):
            notes.append(Note(f"The first row is data, and no header: {list_names(row.values())}."))
        yield line, row


def xlsx_rows(path: Path, options: ReadOptions, limits: Limits, notes: list[Note]) -> Rows:
    import openpyxl

    names, columns = options.header_names, options.mapping.columns
    try:
        with zipfile.ZipFile(path) as archive:
            limits.enforce(
                "max_unpacked_bytes", sum(member.file_size for member in archive.infolist()), "the unpacked file"
            )
        book = openpyxl.load_workbook(io.BytesIO(path.read_bytes()), read_only=True, data_only=True)
        sheet = options.split if options.split in book.sheetnames else None
        tops = {
            name: list(islice(_cells(book[name], limits), ROWS_ABOVE_HEADER))
            for name in ([sheet] if sheet else book.sheetnames)
        }
        found = {name: above for name, rows in tops.items() if (above := header_position(rows, names)) is not None}
        found = dict.fromkeys(tops, 0) if columns else found
        if not found:
            raise no_header(path.name, tops.values(), names)
        name, above = next(iter(found.items()))
        if others := [sheet_name for sheet_name in book.sheetnames if sheet_name != name and not sheet]:
            notes.append(Note(f"Read the sheet {name}, and not {list_names(others)}.", Hint("Choose another", "split")))
        records = islice(enumerate(_cells(book[name], limits), 1), above, None)
        rows = _under_columns(records, columns, notes) if columns else _under_header(records, "")
        yield from rows if sheet else rows_of_split(rows, options.split, notes, book.sheetnames)
    except RequestError:
        raise
    except Exception as error:  # a damaged workbook raises many kinds
        raise RequestError(f"{path.name} cannot be read as an xlsx workbook: {str(error)[:120]}") from None


def _cells(sheet: Any, limits: Limits) -> Iterator[list[str]]:
    sheet.reset_dimensions()  # the stated size is often wrong
    size = 0
    for row in sheet.iter_rows():
        cells = [cell_text(value_of(cell)) for cell in row]
        size += sum(map(len, cells)) + 8 * len(cells) + 8  # cells that share one text are stored once
        limits.enforce("max_unpacked_bytes", size, "the unpacked file")
        yield cells


def value_of(cell: Any) -> Any:
    """Return a cell's value. A number whose format pads it with zeros is a code, and becomes the text that is shown."""
    if type(cell.value) is not int or cell.value < 0:
        return cell.value
    shape = re.sub(r'\[.*?\]|;.*|[\\"]', "", cell.number_format or "")  # without its locale, other sections and escapes
    if not re.fullmatch("0[0-]*0", shape) or len(str(cell.value)) > shape.count("0"):
        return cell.value
    return shape.replace("0", "{}").format(*str(cell.value).zfill(shape.count("0")))


def cell_text(value: object) -> str:
    """Write a spreadsheet's cell as a CSV file would hold it."""
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    return "" if value is None else f"{value:.15g}" if isinstance(value, float) else str(value)


def header_position(rows: list[list[str]], names: Collection[str]) -> int | None:
    """The row that holds one of the names. A title may hold one too, but has fewer cells; data above it has as many."""
    named = [at for at, cells in enumerate(rows) if any(field_name(cell) in names for cell in cells)]
    if not named:
        return None
    at = next((at for at in named if _filled(rows[at]) > 1), named[0])
    is_data = _filled(rows[at]) > 2 and any(_filled(cells) >= _filled(rows[at]) for cells in rows[:at])
    return None if is_data else at


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def records_in(lines: Iterable[str], separator: str, spaced: bool) -> Iterator[tuple[int, list[str] | RequestError]]:
    """Yield each record with its line number. After a stray quote, reading goes on at the next line."""
    unread, again, taken, number = iter(lines), deque[str](), list[str](), 1
    widest = 0  # of the records so far

    def next_line() -> str | None:
        line = again.popleft() if again else next(unread, None)
        taken.extend([] if line is None else [line])
        return line

    while True:
        try:
            for cells in csv.reader(iter(next_line, None), delimiter=separator, skipinitialspace=spaced, strict=True):
                widest = max(widest, len(cells))
                if (
                    separator == "\t"
                    and len(taken) > 1
                    and _are_whole_rows(taken, range(max(len(cells), 2), widest + 1))
                ):
                    yield from enumerate(map(_split_plainly, taken), number)
                else:
                    yield number, cells
                number += len(taken)
                taken.clear()
            return
        except csv.Error as error:
            fault = RequestError(f'a quote is out of place ({error}). Inside quotes, write " as "".')
            yield number, _split_plainly(taken[0]) if separator == "\t" else fault  # many TSV files quote nothing
            again.extendleft(reversed(taken[1:]))
            number += 1
            taken.clear()


def _are_whole_rows(lines: list[str], widths: range) -> bool:
    """Tell whether the lines of one quoted record are each a row, so that their quotes are only text."""
    return all(len(_split_plainly(line)) in widths and not line.startswith("\t") for line in lines if line.strip())


def _split_plainly(line: str) -> list[str]:
    return line.rstrip("\r\n").split("\t")


def _under_header(records: Iterable[tuple[int, list[str] | RequestError]], advice: str) -> Rows:
    header: list[str] | None = None
    for line, cells in records:
        if isinstance(cells, RequestError):
            if header is None:
                raise RequestError(f"line {line}: {cells}")
            yield line, cells
        elif header is None:
            header = [cell.strip() for cell in cells]
        elif _filled(cells) and [*map(field_name, cells)] != [*map(field_name, header)]:
            yield line, _named_cells(header, cells, advice)


def _named_cells(header: list[str], cells: list[str], advice: str) -> dict[str, str] | RequestError:
    if _filled(cells[len(header) :]):
        return RequestError(f"{len(cells)} cells under {len(header)} columns{advice}")
    row: dict[str, tuple[str, str]] = {}
    for number, (name, cell) in enumerate(zip(header, cells, strict=False), 1):
        name = name or (f"column {number}" if cell.strip() else "")
        if name and row.setdefault(field_name(name), (name, cell))[1] != cell:
            return RequestError(f"two columns are named {name}")
    return dict(row.values())
