"""A writer for each format."""

import dataclasses
import json
import zipfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from jaxreturns._src.call.arrays import Refusal
from jaxreturns.files import cells
from jaxreturns.files.cells import pc
from jaxreturns.files.readers.source import rows_at_once
from jaxreturns.files.scratch import Scratch, Shelved

Writer = Callable[[Iterable[pa.Table], pa.Schema, Path], None]

_A_NUMBER = r"^ *[-+](\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)? *$|^ *(?i:[-+](inf|infinity|nan)) *$"


class Unwritable(Exception):
    """A kept column that the format cannot hold."""

    def __init__(self, name: str, problem: str) -> None:
        self.name, self.problem = name, problem


def writer_for(output: Path) -> Writer:
    writers = {".parquet": write_parquet, ".csv": write_csv, ".jsonl": _write_json_lines, ".npz": _write_npz}
    writers |= {".hdf5": _write_hdf5, ".h5": _write_hdf5}
    if output.suffix.lower() not in writers:
        raise Refusal(f"{output}: the extension picks the format, and must be one of {', '.join(writers)}.")
    return writers[output.suffix.lower()]


def write_parquet(tables: Iterable[pa.Table], schema: pa.Schema, path: Path) -> None:
    # Compression would cost most of the time, and gains little on floats. Rewards often take few values,
    # so they get a dictionary, with a limit at which it soon gives up on those that do not.
    dense = ("reward", "returns", "advantages", "targets")
    whole = [field.name for field in schema if pa.types.is_integer(field.type)]
    text = [field.name for field in schema if cells.is_text(field.type)]
    with pyarrow.parquet.ParquetWriter(
        path,
        schema,
        use_dictionary=["reward", *text],  # pyright: ignore[reportArgumentType]
        dictionary_pagesize_limit=1 << 14,
        compression={name: "none" if name in dense else "snappy" for name in schema.names},  # pyright: ignore[reportArgumentType]
        write_batch_size=1 << 14,
        column_encoding=dict.fromkeys(whole, "DELTA_BINARY_PACKED"),
        write_statistics=["episode"],  # pyright: ignore[reportArgumentType]
    ) as writer:
        for table in tables:
            writer.write_table(table)


def write_csv(tables: Iterable[pa.Table], schema: pa.Schema, path: Path) -> None:
    """Arrow's own writer would quote every text cell, and so mark a number that is kept as typed as text."""
    for field in schema:
        if pa.types.is_nested(field.type):
            raise Unwritable(field.name, "it has several values a step, which CSV cannot hold. Write Parquet")
    with path.open("wb") as file:
        file.write(",".join(_csv_cells("", pa.array(schema.names)).to_pylist()).encode() + b"\n")
        for table in tables:
            columns = [_csv_cells(name, cells.whole(table[name])) for name in schema.names]
            rows = pc.binary_join_element_wise(*columns, ",", null_handling="replace")
            text = pc.binary_join(pa.ListArray.from_arrays([0, len(rows)], rows), "\n")
            file.writelines([text[0].as_buffer(), b"\n"])


def _csv_cells(name: str, column: pa.Array) -> pa.Array:
    try:
        text = column.cast(pa.string())
    except pa.ArrowException:
        raise Unwritable(name, "it is neither numbers nor UTF-8 text, so CSV cannot hold it. Write Parquet") from None
    if not cells.is_text(column.type) and not cells.is_bytes(column.type):
        return text
    # Text that a spreadsheet would run gets a leading apostrophe.
    defused = pc.replace_substring_regex(text, r"^(\s*[-=+@]|[\t\r])", r"'\1")
    text = pc.if_else(pc.match_substring_regex(text, _A_NUMBER), text, defused)
    # A spreadsheet may split at semicolons or tabs too, and would then run what follows one.
    quoted = pc.binary_join_element_wise('"', pc.replace_substring(text, '"', '""'), '"', "")
    return pc.if_else(pc.match_substring_regex(text, '[",;\t\r\n]'), quoted, text)


def _write_json_lines(tables: Iterable[pa.Table], schema: pa.Schema, path: Path) -> None:
    encode = json.JSONEncoder(ensure_ascii=False, default=str).encode
    with path.open("w", encoding="utf-8") as file:
        for table in tables:
            # Python's objects take several times the room of Arrow's.
            for batch in table.to_batches(rows_at_once(1 << 12, 16 * table.nbytes / len(table))):
                file.writelines(encode(row) + "\n" for row in batch.to_pylist())


@dataclasses.dataclass
class _Spooled:
    """One array of the output, set aside in pieces, as its shape and dtype are known only at the end."""

    column: str
    kind: pa.DataType
    shelved: list[Shelved] = dataclasses.field(default_factory=list)
    rows: int = 0

    def pieces(self) -> Iterator[pa.Array]:
        return (cells.whole(shelved.load()[0]) for shelved in self.shelved)

    def form(self) -> tuple[tuple[int, ...], np.dtype]:
        """The shape and dtype that hold every piece."""
        forms = {(x.shape[1:], x.dtype) for x in (_to_numpy(self.column, piece) for piece in self._slices())}
        shapes, dtypes = zip(*forms, strict=True)
        if len(set(shapes)) > 1:
            raise _not_rectangular(self.column)
        return (self.rows, *shapes[0]), np.result_type(*dtypes)

    def arrays(self, dtype: np.dtype) -> Iterator[np.ndarray]:
        for piece in self.pieces():
            at_once = rows_at_once(len(piece), dtype.itemsize)
            for start in range(0, len(piece), at_once):
                yield _to_numpy(self.column, piece[start : start + at_once]).astype(dtype, copy=False)

    def _slices(self) -> Iterator[pa.Array]:
        for piece in self.pieces():
            if cells.is_text(self.kind):  # Only the longest cell matters, and padding the others would be costly.
                lengths = pc.utf8_length(piece.cast(pa.string())).fill_null(0).to_numpy()
                piece = piece.slice(lengths.argmax(), 1)
            yield piece


def _spool(tables: Iterable[pa.Table], folder: Path) -> dict[str, _Spooled]:
    spooled: dict[str, _Spooled] = {}
    for table in tables:
        for column in table.column_names:
            for name, values in _leaves(column, cells.whole(table[column])):
                array = spooled.setdefault(name, _Spooled(column, values.type))
                array.shelved.append(Scratch(folder).shelve(pa.table({name: values})))
                array.rows += len(values)
    return spooled


def _leaves(name: str, column: pa.Array) -> Iterator[tuple[str, pa.Array]]:
    """Each field of a struct is an array of its own, named `column/field`."""
    if pa.types.is_struct(column.type):
        for field, inner in zip(column.type, column.flatten(), strict=True):
            yield from _leaves(f"{name}/{field.name}", inner)
    else:
        yield name, column


def _write_npz(tables: Iterable[pa.Table], schema: pa.Schema, path: Path) -> None:
    spooled = _spool(tables, path.parent)
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in spooled.items():
            shape, dtype = array.form()
            header = {"descr": np.lib.format.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array_header_2_0(member, header)
                for values in array.arrays(dtype):
                    member.write(values.tobytes())


def _write_hdf5(tables: Iterable[pa.Table], schema: pa.Schema, path: Path) -> None:
    import h5py

    spooled = _spool(tables, path.parent)
    with h5py.File(path, "w", track_order=True) as file:
        for name, array in spooled.items():
            if cells.is_bytes(array.kind):
                shape, dtype, pieces = (array.rows,), h5py.vlen_dtype(np.uint8), map(_byte_arrays, array.pieces())
            elif cells.is_text(array.kind) or pa.types.is_temporal(array.kind):  # HDF5 has no dates.
                shape, dtype, pieces = (array.rows,), h5py.string_dtype(), map(_texts, array.pieces())
            else:
                shape, dtype = array.form()
                pieces = array.arrays(dtype)
            try:
                dataset, start = file.create_dataset(name, shape, dtype), 0
                for values in pieces:
                    dataset.write_direct(
                        np.ascontiguousarray(values, dtype), dest_sel=np.s_[start : start + len(values)]
                    )
                    start += len(values)
            except (ValueError, TypeError) as error:
                raise Unwritable(array.column, f"HDF5 cannot hold it ({error}). Write Parquet") from None


def _texts(column: pa.Array) -> np.ndarray:
    return column.cast(pa.string()).fill_null("").to_numpy(zero_copy_only=False)


def _byte_arrays(column: pa.Array) -> np.ndarray:
    return np.fromiter((np.frombuffer(cell or b"", np.uint8) for cell in column.to_pylist()), object, len(column))


def _to_numpy(name: str, column: pa.Array) -> np.ndarray:
    if cells.is_text(column.type):
        return np.array(_texts(column), str)
    if cells.is_list(column.type):
        if column.null_count or len(pc.list_value_length(column).unique()) > 1:
            raise _not_rectangular(name)
        inner = _to_numpy(name, column.flatten())
        return inner.reshape(len(column), len(inner) // len(column), *inner.shape[1:])
    if column.type == pa.null() or (column.type == pa.bool_() and column.null_count):
        column = column.cast(pa.float64())
    values = column.to_numpy(zero_copy_only=False)
    if values.dtype.hasobject:
        raise _not_rectangular(name)
    return values


def _not_rectangular(name: str) -> Unwritable:
    return Unwritable(name, "it is not a plain array of one shape, so it could be held only as a pickle. Write Parquet")
