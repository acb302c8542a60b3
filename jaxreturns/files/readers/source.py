"""What every reader offers."""

import abc
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from jaxreturns.files.columns import Wanted

GROUP = "(group)"
"""The column of episode ids that a reader adds where the file is laid out by episode."""


class Source(abc.ABC):
    """One file, of which only the header has been read. It holds nothing open, so it can go to a worker."""

    layout: str
    names: list[str]
    grouped = False
    """Each group is one episode, whatever its flags say."""
    typed = True
    """False if every cell is text."""
    decimal_commas: frozenset[str] = frozenset()
    """The columns in which 1,5 is a number and 1.500 is not."""

    def __init__(self, path: Path, wanted: Wanted) -> None:
        self.path = path
        self.look(wanted)

    @abc.abstractmethod
    def look(self, wanted: Wanted) -> None:
        """Find the layout and the columns' names."""

    @abc.abstractmethod
    def read(self, names: Sequence[str], first_row: int, rows: int) -> Iterator[Any]:
        """Tables of the named columns, of about `rows` rows or fewer, for the part that starts at `first_row`."""

    def parts(self) -> list[int]:
        """The first row of each stretch that can be read by itself."""
        return [0]

    def locate(self, row: int) -> str:
        return f"{self.path}, row {row + 1}"


def from_numpy(values: np.ndarray) -> Any:
    """An Arrow array with a row for each entry of the first axis."""
    if values.dtype.kind in "SO":
        return pa.array(values.tolist()).cast(pa.string())
    values = values.astype(values.dtype.newbyteorder("="), copy=False)
    if values.ndim == 1:
        return pa.array(values)
    return pa.FixedSizeListArray.from_arrays(from_numpy(values.reshape(-1, *values.shape[2:])), values.shape[1])
