"""Reads Parquet. It stores a repeated value once, so a file is measured before any of it is expanded."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow
import pyarrow.compute
from numpy.typing import NDArray
from pyarrow.parquet import ParquetFile

from repairgym.common.errors import InputError, as_input_error

_MAX_EXPANSION = 1000
"""Beyond the size of two records, a file may expand this many times, which is about as far as gzip can."""
_VALUE_BYTES = 16
"""What any value is taken to cost, beside its text."""
_BATCH_ROWS, _MEASURED_ROWS = 64, 4096
_SMALL_COLUMN_BYTES = 4 << 20
"""A smaller column is measured as a dictionary. That would be slow for a larger one, which may fill a batch anyway."""
_BY_PREFIX = "DELTA_BYTE_ARRAY"
"""This encoding stores what each text adds to the one before it, and can only be measured by expanding it."""


def parquet_records(path: Path, stream: IO[bytes], max_record_bytes: int) -> Iterator[dict[str, Any]]:
    source = stream if path.is_file() else io.BytesIO(stream.read())
    file_bytes = len(source.getvalue()) if isinstance(source, io.BytesIO) else path.stat().st_size
    with as_input_error(f"cannot read {path} as Parquet", pyarrow.ArrowException, ValueError, OverflowError):
        table = ParquetFile(source)
        budget = _Budget(path, 2 * max_record_bytes + _MAX_EXPANSION * file_bytes, max_record_bytes)
        largest = [_measure(source, table, number, budget) for number in range(table.num_row_groups)]
        for number, size in enumerate(largest):
            for batch in table.iter_batches(min(_BATCH_ROWS, max_record_bytes // size), row_groups=[number]):
                yield from batch.to_pylist()


class _Budget:
    """How much a file, and each of its records, may hold once it is expanded."""

    def __init__(self, path: Path, file_bytes: int, record_bytes: int) -> None:
        self._path, self._file_bytes, self.record_bytes = path, file_bytes, record_bytes
        self.spent = 0

    def check(self, *, more: int, record: int) -> None:
        if record > self.record_bytes:
            raise InputError(f"{self._path} has a record larger than {self.record_bytes >> 20} MB")
        if self.spent + more > self._file_bytes:
            raise InputError(
                f"{self._path} expands to more than {self._file_bytes >> 20} MB, over {_MAX_EXPANSION} times its size; "
                "if that is intended, save it as JSON Lines"
            )


def _measure(source: IO[bytes], table: ParquetFile, number: int, budget: _Budget) -> int:
    """Charges a row group to the budget, and returns the size of its largest record."""
    group = table.metadata.row_group(number)
    columns, num_rows = [group.column(at) for at in range(group.num_columns)], max(group.num_rows, 1)
    widths = [max(table.schema.column(at).length, _VALUE_BYTES) for at in range(group.num_columns)]
    declared = max(group.total_byte_size, sum(own.num_values * n for own, n in zip(columns, widths, strict=True)))
    budget.check(more=declared, record=declared // num_rows)

    texts = {at: own for at, own in enumerate(columns) if own.physical_type == "BYTE_ARRAY"}
    by_prefix = {at: own for at, own in texts.items() if _BY_PREFIX in own.encodings}
    worst_row = sum(own.num_values * own.total_uncompressed_size for own in by_prefix.values()) // num_rows
    budget.check(more=worst_row, record=0)
    step = min(_MEASURED_ROWS, max(budget.record_bytes // max(worst_row, 1), 1))
    small = [at for at in texts.keys() - by_prefix if texts[at].total_compressed_size < _SMALL_COLUMN_BYTES]
    if len(small) + len(by_prefix) < len(texts):
        step = min(step, _BATCH_ROWS)
    unexpanded, largest = ParquetFile(source, metadata=table.metadata, read_dictionary=small), 1
    for batch in unexpanded.iter_batches(step, row_groups=[number]):
        sizes = _sizes(batch.to_struct_array())
        largest = max(largest, int(sizes.max(initial=0)))
        budget.check(more=int(sizes.sum()), record=largest)
        budget.spent += int(sizes.sum())
    return largest


def _sizes(values: pyarrow.Array) -> NDArray[np.int64]:
    """The bytes that each of the values takes once it is expanded."""
    sizes = np.full(len(values), _VALUE_BYTES, np.int64)
    if isinstance(values, pyarrow.ExtensionArray):
        return _sizes(values.storage)
    if isinstance(values, pyarrow.DictionaryArray):
        known = np.append(_sizes(values.dictionary), _VALUE_BYTES)
        indices: NDArray[np.int64] = values.indices.cast("int64").fill_null(-1).to_numpy()
        return known[indices]
    if isinstance(values, pyarrow.StructArray):
        return sum(map(_sizes, values.flatten()), sizes)
    if isinstance(values, pyarrow.MapArray):
        values = values.cast(pyarrow.list_(pyarrow.struct([values.type.key_field, values.type.item_field])))
    if pyarrow.types.is_nested(values.type):
        lengths = pyarrow.compute.list_value_length(values).fill_null(0).to_numpy()
        np.add.at(sizes, np.repeat(np.arange(len(values)), lengths), _sizes(values.flatten()))
    elif "string" in str(values.type) or "binary" in str(values.type):
        sizes += pyarrow.compute.binary_length(values.cast("large_binary")).fill_null(0).to_numpy()
    return sizes
