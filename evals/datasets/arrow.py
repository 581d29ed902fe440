"""Parquet files and Hugging Face datasets. A class label is given by its name."""

import json
from collections.abc import Iterable, Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np

from evals.types.notes import Note
from handler_core.errors import RequestError
from handler_core.extras import require
from handler_core.settings import Limits
from handler_core.wording import Hint, list_names

_USUAL_SPLITS = ("test", "validation", "dev", "eval")
_MAX_BATCH_ROWS = 1024


def parquet_rows(path: Path, limits: Limits) -> Iterator[dict[str, Any]]:
    require("pyarrow", "parquet", "Reading Parquet")
    import pyarrow
    import pyarrow.parquet

    try:
        with path.open("rb") as opened:
            file = pyarrow.parquet.ParquetFile(opened)
            groups = [file.metadata.row_group(at) for at in range(file.num_row_groups)]
            values = sum(group.column(at).num_values for group in groups for at in range(group.num_columns))
            size = sum(group.total_byte_size for group in groups)
            limits.enforce("max_unpacked_bytes", max(size, values), "the unpacked file")
            # A value that many rows repeat is stored once, so only reading shows the true size.
            batch_rows, size = max(1, min(_MAX_BATCH_ROWS, limits.max_unpacked_bytes // max(size, 1))), 0
            info = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}")).get("info", {})
            for batch in file.iter_batches(batch_rows):
                size += batch.nbytes
                limits.enforce("max_unpacked_bytes", size, "the unpacked file")
                yield from plain_rows(batch.to_pylist(), info.get("features", {}), file.schema_arrow)
    except RequestError:
        raise
    except (pyarrow.ArrowException, OSError, ValueError, AttributeError) as error:
        raise RequestError(f"{path.name} cannot be read as Parquet: {str(error)[:120]}") from None


def dataset_rows(name: str, subset: str | None, split: str | None, limits: Limits, notes: list[Note]) -> Iterator[Any]:
    """`name` is a Hub id, or a folder that `load_dataset` or `load_from_disk` reads."""
    require("datasets", "datasets", f"{name} is no file. Reading a dataset by its id or folder")
    import datasets

    try:
        is_saved = any(Path(name, file).exists() for file in ("dataset_dict.json", "state.json"))
        found = datasets.load_from_disk(name) if is_saved else datasets.load_dataset(name, subset, streaming=True)
        if isinstance(found, dict):
            found = found[_choose_split(list(map(str, found)), split, notes)]
        size = 0
        features = found.features or datasets.Features()
        for row in plain_rows(found, features.to_dict(), features.arrow_schema):
            size += len(repr(row))
            limits.enforce("max_unpacked_bytes", size, "the dataset")
            yield row
    except RequestError:
        raise
    except Exception as error:  # the Hub, the network and each file format have their own kinds
        cause = " ".join(str(error).split())[:300]
        raise RequestError(f"{name} is no file, and cannot be loaded as a dataset: {cause}") from None


def _choose_split(splits: list[str], wanted: str | None, notes: list[Note]) -> str:
    chosen = wanted or next(
        (usual for usual in _USUAL_SPLITS if usual in splits), splits[0] if len(splits) == 1 else None
    )
    if chosen not in splits:
        raise RequestError(f"The dataset has the splits {list_names(splits)}.", hint=Hint("Choose one", "split"))
    if not wanted:
        notes.append(Note(f"Read the split {chosen}, of {list_names(splits)}."))
    return str(chosen)


def _as_written(value: Any, has_float32: bool) -> Any:
    """Undo what Arrow adds: a null for each key of other rows' objects, and the false digits of a float32."""
    if isinstance(value, dict):
        return {key: _as_written(inner, has_float32) for key, inner in value.items() if inner is not None}
    if isinstance(value, list):
        return [_as_written(inner, has_float32) for inner in value]
    if isinstance(value, Decimal) and Decimal(str(float(value))) == value:  # JSON has no other kind of number
        return int(value) if value.as_tuple().exponent == 0 else float(value)
    is_widened = has_float32 and isinstance(value, float) and float(np.float32(value)) == value
    return float(str(np.float32(value))) if is_widened else value


def plain_rows(rows: Iterable[dict[str, Any]], features: dict[str, Any], schema: Any) -> Iterator[dict[str, Any]]:
    """Yield rows as they were written, with classes by their names. A hidden label, which is -1, becomes none."""
    narrow = {field.name for field in schema if "float" in str(field.type)}  # a float64 is called a double
    inner = {
        column: feature.get("feature", feature) for column, feature in features.items() if isinstance(feature, dict)
    }
    classes = {
        column: dict(enumerate(feature["names"]))
        for column, feature in inner.items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" and feature.get("names")
    }
    for row in rows:
        yield {column: _as_written(value, column in narrow) for column, value in row.items()} | {
            column: [*map(names.get, row[column])] if isinstance(row[column], list) else names.get(row[column])
            for column, names in classes.items()
            if column in row
        }
