"""NPZ and HDF5 files, read a slice at a time."""

import bisect
import contextlib
import itertools
import math
import re
import zipfile
from collections.abc import Iterator, Sequence
from typing import IO, Any

import h5py
import numpy as np
import pyarrow as pa

from jaxreturns._src.call.arrays import Refusal
from jaxreturns.files.columns import Wanted
from jaxreturns.files.paths import natural_order
from jaxreturns.files.readers.source import GROUP, Source, from_numpy


class Npz(Source):
    layout = "NPZ arrays"

    def look(self, wanted: Wanted) -> None:
        with zipfile.ZipFile(self.path) as archive:
            self.names = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]

    def read(self, names: Sequence[str], first_row: int, rows: int) -> Iterator[Any]:
        with zipfile.ZipFile(self.path) as archive, contextlib.ExitStack() as stack:
            files = {name: stack.enter_context(archive.open(f"{name}.npy")) for name in names}
            headers = {name: self._header(name, file) for name, file in files.items()}
            length = _common_length({name: shape for name, (shape, _) in headers.items()}, str(self.path))
            for start in range(0, length, rows):
                count, columns = min(rows, length - start), []
                for name, (shape, dtype) in headers.items():
                    data = files[name].read(count * math.prod(shape[1:]) * dtype.itemsize)
                    columns.append(from_numpy(np.frombuffer(data, dtype).reshape(count, *shape[1:])))
                yield pa.table(columns, names)

    def _header(self, name: str, file: IO[bytes]) -> tuple[tuple[int, ...], np.dtype]:
        old = np.lib.format.read_magic(file) == (1, 0)
        shape, by_column, dtype = (np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(
            file
        )
        if dtype.hasobject:
            raise Refusal(f"{self.path}, column {name!r}: it holds pickled objects, which are never loaded.")
        if by_column and math.prod(shape[1:]) > 1:
            raise Refusal(f"{self.path}, column {name!r}: it is in Fortran order. Save np.ascontiguousarray of it.")
        return shape, dtype


class Hdf5(Source):
    def look(self, wanted: Wanted) -> None:
        with h5py.File(self.path, "r") as file:
            self.names = _datasets(file)
            self.layout, self.groups = "HDF5 arrays (D4RL)", ["/"]
            parent: Any = file["data"] if isinstance(file.get("data"), h5py.Group) else file
            groups = sorted((name for name in parent if isinstance(parent.get(name), h5py.Group)), key=natural_order)
            numbered = [name for name in groups if re.search(r"\d$", name)]
            if groups and not wanted.candidates("reward", self.names):
                self.grouped, self.layout = True, "HDF5, a group an episode (Minari, robomimic)"
                self.groups = [f"{parent.name.rstrip('/')}/{name}" for name in numbered or groups]
                self.names = _datasets(file[self.groups[0]])
            self.rewards = wanted.candidates("reward", self.names)

    def read(self, names: Sequence[str], first_row: int, rows: int) -> Iterator[Any]:
        stored = [name for name in names if name != GROUP]
        with h5py.File(self.path, "r") as file:
            for group, label in zip(self.groups, self._labels(), strict=True):
                where = f"{self.path}, group {group}"
                datasets: dict[str, Any] = {name: file.get(f"{group}/{name}") for name in stored}
                for name, dataset in datasets.items():
                    if not isinstance(dataset, h5py.Dataset):
                        raise Refusal(f"{where}: there is no column {name!r}.")
                length = _common_length({name: dataset.shape for name, dataset in datasets.items()}, where)
                for start in range(0, length, rows):
                    table = pa.table([from_numpy(x[start : start + rows]) for x in datasets.values()], stored)
                    yield table.append_column(GROUP, pa.repeat(label, table.num_rows)) if self.grouped else table

    def locate(self, row: int) -> str:
        if not self.grouped:
            return super().locate(row)
        with h5py.File(self.path, "r") as file:
            rewards: Any = (file.get(f"{group}/{self.rewards[0]}", ()) for group in self.groups)
            starts = [0, *itertools.accumulate(map(len, rewards))]
        group = bisect.bisect_right(starts, row) - 1
        return f"{self.path}, group {self.groups[group]}, row {row - starts[group] + 1}"

    def _labels(self) -> list[str]:
        """Each group's number where that tells them apart, or else its name."""
        names = [group.rsplit("/", 1)[-1] for group in self.groups]
        numbers = [str(int(found[0])) for name in names if (found := re.search(r"\d+$", name))]
        return numbers if len(set(numbers)) == len(names) else names


def _datasets(group: Any) -> list[str]:
    """Arrays in a group and directly below it, such as `infos/success`."""
    names = []
    for name, item in itertools.islice(group.items(), 1000):
        if isinstance(item, h5py.Dataset):
            names.append(name)
        elif isinstance(item, h5py.Group) and not re.search(r"\d$", name) and name != "data":
            names += [f"{name}/{inner}" for inner, x in item.items() if isinstance(x, h5py.Dataset)]
    return names


def _common_length(shapes: dict[str, tuple[int, ...]], where: str) -> int:
    (first, expected), *_ = shapes.items()
    for name, shape in shapes.items():
        if not shape or shape[0] != expected[0]:
            raise Refusal(
                f"{where}, column {name!r}: expected a row a step, but its shape is {shape} ({first}: {expected})."
            )
    return expected[0]
