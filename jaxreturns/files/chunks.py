"""The first pass: each file is checked and written to scratch as chunks of one layout.

A chunk's rows are grouped into *pieces*, one for each episode id in it. Chunks meet only through
their tables of pieces, so no pass needs more than one chunk's rows at a time.
"""

import dataclasses
import hashlib
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from jaxreturns._src.call.arrays import Refusal
from jaxreturns.files import cells
from jaxreturns.files.cells import pc
from jaxreturns.files.readers import reading
from jaxreturns.files.readers.source import Source

CHUNK_ROWS = 1 << 19
CHUNK_BYTES = 1 << 25
CHUNK_PIECES = 1 << 17

TERMINATED, FLAGGED, START = 1, 2, 4
"""The bits of the column "flags"."""

EDGE = np.dtype([("present", "?"), ("flags", "u1"), ("value", "f8"), ("whole", "i8"), ("fraction", "f8")])
"""What a row's neighbour needs to know of it."""

CARRIED = ("returns", "advantages", "complete", "step", "total", "episode")
PIECE = np.dtype(
    [("key", "u8", 2), ("place", "i8"), ("length", "i8")]
    + [(name, EDGE) for name in ("first", "last", "before", "after")]
    + [(name, [("offset", "f8"), ("gain", "f8"), ("cut", "?"), ("incoming", "f8")]) for name in CARRIED]
)
"""A piece: its edge rows and their neighbours, and for each carried quantity its span and what reaches it."""


@dataclasses.dataclass(frozen=True)
class File:
    """A source, with its place among the inputs and its columns by role."""

    number: int
    source: Source
    roles: dict[str, str]
    kept: dict[str, str]

    @property
    def episodes_by(self) -> Literal["group", "id", "flag"]:
        return "group" if self.source.grouped else "id" if "episode" in self.roles else "flag"


@dataclasses.dataclass(frozen=True)
class Chunk:
    """A handle on some rows in scratch."""

    file: File
    first_row: int
    stem: Path
    rows: int
    pieces: int
    types: dict[str, Any]
    """The narrowest type of its ids and of each kept column."""

    def load(self, part: Literal["rows", "labels"]) -> Any:
        return pa.ipc.open_file(pa.memory_map(f"{self.stem}.{part}")).read_all()

    def open_pieces(self) -> Any:
        """Its pieces in order of key, mapped for reading and writing."""
        return np.memmap(f"{self.stem}.pieces", PIECE, "r+")


def split(part: tuple[File, int], scratch: Path, chunk_rows: int) -> list[Chunk]:
    file, row = part
    chunks = []
    for table in _even_tables(file, row, chunk_rows):
        chunks += _store(file, row, table, scratch)
        row += table.num_rows
    return chunks


def _even_tables(file: File, row: int, chunk_rows: int) -> Iterator[Any]:
    """Tables of `chunk_rows` rows, or fewer if they are wide or a column changes type."""
    names = list(dict.fromkeys([*file.roles.values(), *file.kept.values()]))
    # How wide a kept column is cannot be known before it is read.
    tables = file.source.read(names, row, min(chunk_rows, 1 << 12) if file.kept else chunk_rows)
    held, rows, size = [], 0, 0
    while True:
        with reading(file.source.path, row):
            table = next(tables, None)
        if rows and (table is None or size > CHUNK_BYTES or table.schema != held[0].schema):
            yield pa.concat_tables(held)
            held, rows, size = [], 0, 0
        if table is None:
            return
        row += table.num_rows
        while table.num_rows:
            head, table = table[: chunk_rows - rows], table[chunk_rows - rows :]
            held, rows, size = [*held, head], rows + head.num_rows, size + head.nbytes
            if rows == chunk_rows:
                yield pa.concat_tables(held)
                held, rows, size = [], 0, 0


def _store(file: File, first_row: int, table: Any, scratch: Path) -> list[Chunk]:
    parsed = {}
    for role, name in file.roles.items():
        try:
            parsed[role] = _parse(role, cells.tidy(table[name]), name in file.source.decimal_commas)
        except cells.BadCell as bad:
            raise Refusal(f"{file.source.locate(first_row + bad.row)}, column {name!r}: {bad.problem}.") from None

    columns = {role: parsed[role] for role in ("reward", "value", "next_value", "dt") if role in parsed}
    columns["flags"] = _flag_bits(parsed, table.num_rows)
    if "time" in parsed:
        columns["whole"], columns["fraction"] = parsed["time"]
    ids = {role: parsed[role] for role in ("env", "episode") if role in parsed}
    order, lengths, labels = _group(ids, table.num_rows)
    if len(lengths) > CHUNK_PIECES:
        half = table.num_rows // 2
        return _store(file, first_row, table[:half], scratch) + _store(file, first_row + half, table[half:], scratch)
    if order is not None:
        columns = {name: x[order] for name, x in columns.items()} | {"order": order}

    pieces = np.zeros(len(lengths), PIECE)
    pieces["place"], pieces["length"] = np.arange(len(lengths)), lengths
    pieces["key"] = _keys(labels, file.number if file.source.grouped else -1, len(lengths))
    stops = np.cumsum(lengths)
    for edge, rows in (("first", stops - lengths), ("last", stops - 1)):
        pieces[edge]["present"] = True
        for name in columns.keys() & set(EDGE.names or ()):
            pieces[edge][name] = columns[name][rows]

    types = {"episode": cells.natural_type(labels["episode"], False) if "episode" in labels else pa.int64()}
    for name, column in file.kept.items():
        columns[f"kept {name}"] = table[column]
        kind, commas = table[column].type, column in file.source.decimal_commas
        types[f"kept {name}"] = kind if file.source.typed else cells.natural_type(table[column], commas)

    # A task that runs twice must not write over the files of its other run.
    stem = scratch / uuid.uuid4().hex
    for part, data in (("rows", pa.table(columns)), ("labels", pa.table(labels))):
        with pa.ipc.new_file(f"{stem}.{part}", data.schema) as writer:
            writer.write_table(data.unify_dictionaries())
    pieces.take(np.argsort(pieces["key"][:, 0])).tofile(f"{stem}.pieces")
    return [Chunk(file, first_row, stem, table.num_rows, len(pieces), types)]


def _parse(role: str, column: Any, decimal_comma: bool) -> Any:
    if role in ("episode", "env"):
        cells.require_ids(column)
        return column
    if role == "time":
        return cells.times(column, decimal_comma)
    if role in ("terminated", "truncated", "done", "start"):
        return cells.flags(column, decimal_comma)
    values = cells.numbers(column, decimal_comma, may_be_missing=role == "next_value")
    if role == "dt" and values.min() < 0:
        raise cells.BadCell(int(np.argmax(values < 0)), "a step cannot take less than no time")
    return values


def _flag_bits(parsed: dict[str, Any], rows: int) -> np.ndarray:
    never = np.zeros(rows, bool)
    done, truncated = parsed.get("done", never), parsed.get("truncated", never)
    terminated = parsed["terminated"] if "terminated" in parsed else done & ~truncated
    bits = {TERMINATED: terminated, FLAGGED: terminated | truncated | done, START: parsed.get("start", never)}
    return np.bitwise_or.reduce([flag.view(np.uint8) * np.uint8(bit) for bit, flag in bits.items()])


def _group(ids: dict[str, Any], rows: int) -> tuple[np.ndarray | None, np.ndarray, dict[str, Any]]:
    """The order that brings each id's rows together (`None` if they are), and the pieces' lengths and labels."""
    changes = np.zeros(rows, bool)
    changes[0] = True
    for column in ids.values():
        changes[1:] |= np.asarray(pc.not_equal(column[1:], column[:-1]))
    runs = np.flatnonzero(changes)

    # Text is slow, so only the distinct ids are turned into it.
    codes, by_role = np.zeros(len(runs), np.int64), {}
    for role, column in ids.items():
        raw = column.take(runs).dictionary_encode()
        text = cells.labels(raw.dictionary).dictionary_encode()
        by_role[role] = text.dictionary, text.indices.to_numpy()[raw.indices.to_numpy()]
        codes = codes * len(text.dictionary) + by_role[role][1]
    if len(ids) > 1:
        codes = pa.array(codes).dictionary_encode().indices.to_numpy()

    count, lengths, order = int(codes.max()) + 1, np.diff(runs, append=rows), None
    if count < len(runs):
        # On narrow integers a stable sort is a radix sort.
        by_row = np.repeat(codes.astype(np.min_scalar_type(count)), lengths)
        order, lengths = np.argsort(by_row, kind="stable").astype(np.int32), np.bincount(by_row)
    a_run_of = np.empty(count, np.int64)
    a_run_of[codes] = np.arange(len(runs))
    return order, lengths, {role: names.take(indices[a_run_of]) for role, (names, indices) in by_role.items()}


def _keys(labels: dict[str, Any], scope: int, pieces: int) -> np.ndarray:
    """128 bits of hash for each piece's ids, so that pieces can be matched without their text."""
    names = pc.binary_join_element_wise(pa.repeat(str(scope), pieces), *labels.values(), "\0").cast(pa.binary())
    digests = b"".join([hashlib.blake2s(name, digest_size=16).digest() for name in names.to_pylist()])
    return np.frombuffer(digests, np.uint64).reshape(pieces, 2)
