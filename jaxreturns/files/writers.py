"""A writer for each format, and putting the result in place whole or not at all."""

import contextlib
import json
import os
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from jaxreturns._src.call.arrays import Refusal
from jaxreturns.files.cells import is_text, pc

Writer = Callable[[Iterable[Any], Any, Path], None]


def writer_for(output: Path) -> Writer:
    writers = {".parquet": write_parquet, ".csv": _write_csv, ".jsonl": _write_json_lines, ".npz": _write_npz}
    if output.suffix.lower() not in writers:
        raise Refusal(f"{output}: the extension picks the format, and must be one of {', '.join(writers)}.")
    return writers[output.suffix.lower()]


@contextlib.contextmanager
def drafting(output: Path, inputs: Sequence[Path], force: bool) -> Iterator[Path]:
    """A path to write to, in a scratch folder beside `output`, which it replaces only if all goes well."""

    def require_free() -> None:
        if not output.parent.is_dir():
            raise Refusal(f"{output}: there is no folder {output.parent}.")
        if output.is_dir():
            raise Refusal(f"{output}: it is a folder. Give the name of a file.")
        if output.exists() and any(output.samefile(path) for path in inputs):
            raise Refusal(f"{output}: it is one of the inputs, which are never replaced. Choose another name.")
        if os.path.lexists(output) and not force:
            raise Refusal(f"{output}: it already exists. Use --force to replace it.")

    require_free()
    with tempfile.TemporaryDirectory(prefix=".jaxreturns-", dir=output.parent.absolute()) as scratch:
        draft = Path(scratch, f"draft{output.suffix}")
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file)
        require_free()
        draft.replace(output)


def write_parquet(tables: Iterable[Any], schema: Any, path: Path) -> None:
    # Compression would cost most of the time, and gains little on floats. Rewards often take few values,
    # so they get a dictionary, with a limit at which it soon gives up on those that do not.
    dense = ("reward", "returns", "advantages", "targets")
    whole = [field.name for field in schema if pa.types.is_integer(field.type)]
    text = [field.name for field in schema if is_text(field.type)]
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


def _write_csv(tables: Iterable[Any], schema: Any, path: Path) -> None:
    def defuse(column: Any) -> Any:
        """Text that a spreadsheet would run gets a leading apostrophe."""
        if pa.types.is_dictionary(column.type):
            return defuse(column.cast(column.type.value_type))
        if not is_text(column.type) and "binary" not in str(column.type):
            return column
        return pc.replace_substring_regex(column.cast(pa.string()), r"^(\s*[-=+@]|[\t\r])", r"'\1")

    for field in schema:
        if pa.types.is_nested(field.type):
            raise Refusal(f"the column {field.name!r} has several values a step, which CSV cannot hold. Write Parquet.")
    names = defuse(pa.array(schema.names)).to_pylist()
    with path.open("wb") as file:
        for number, table in enumerate(tables):
            options = pyarrow.csv.WriteOptions(include_header=number == 0)
            pyarrow.csv.write_csv(pa.table([defuse(column) for column in table.columns], names), file, options)


def _write_json_lines(tables: Iterable[Any], schema: Any, path: Path) -> None:
    encode = json.JSONEncoder(ensure_ascii=False, default=str).encode
    with path.open("w", encoding="utf-8") as file:
        for table in tables:
            for batch in table.to_batches(1 << 12):
                file.writelines(encode(row) + "\n" for row in batch.to_pylist())


def _write_npz(tables: Iterable[Any], schema: Any, path: Path) -> None:
    # An archive holds one column after another, so each is gathered in a file of its own first.
    parts: dict[str, list[tuple[tuple[int, ...], np.dtype]]] = {name: [] for name in schema.names}
    for table in tables:
        for place, name in enumerate(schema.names):
            values = _to_numpy(name, table[name].combine_chunks())
            parts[name].append((values.shape, values.dtype))
            with path.with_name(f"column{place}").open("ab") as file:
                np.save(file, values, allow_pickle=False)

    with zipfile.ZipFile(path, "w") as archive:
        for place, (name, pieces) in enumerate(parts.items()):
            shapes, dtypes = zip(*pieces, strict=True)
            if len({shape[1:] for shape in shapes}) > 1:
                raise _not_rectangular(name)
            dtype, shape = np.result_type(*set(dtypes)), (sum(shape[0] for shape in shapes), *shapes[0][1:])
            header = {"descr": np.lib.format.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
            with (
                archive.open(f"{name}.npy", "w", force_zip64=True) as member,
                path.with_name(f"column{place}").open("rb") as file,
            ):
                np.lib.format.write_array_header_2_0(member, header)
                for _ in pieces:
                    member.write(np.load(file).astype(dtype, copy=False).tobytes())


def _to_numpy(name: str, column: Any) -> np.ndarray:
    if pa.types.is_dictionary(column.type):
        return _to_numpy(name, column.dictionary_decode())
    if is_text(column.type):
        return np.array(column.fill_null("").to_pylist(), str)
    if "list" in str(column.type).partition("<")[0]:
        if column.null_count or len(pc.list_value_length(column).unique()) > 1:
            raise _not_rectangular(name)
        inner = _to_numpy(name, column.flatten())
        return inner.reshape(len(column), -1, *inner.shape[1:])
    values = column.to_numpy(zero_copy_only=False)
    if values.dtype.hasobject:
        raise _not_rectangular(name)
    return values


def _not_rectangular(name: str) -> Refusal:
    return Refusal(f"the column {name!r} is not a plain array, so NPZ could hold it only as a pickle. Write Parquet.")
