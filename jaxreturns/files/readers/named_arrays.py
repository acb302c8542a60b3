"""NPZ and HDF5 files, read a slice at a time."""

import abc
import bisect
import contextlib
import dataclasses
import itertools
import math
import re
import shlex
import zipfile
from collections.abc import Callable, Iterator, Sequence
from typing import IO, TYPE_CHECKING, Literal, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from jaxreturns._src.call.arrays import Refusal
from jaxreturns.files.columns import Wanted, plain
from jaxreturns.files.paths import natural_order
from jaxreturns.files.readers.source import GROUP, FileSource, rows_at_once

if TYPE_CHECKING:
    import h5py

VARIABLE_CELL_BYTES = 1 << 15
"""A guess on the safe side, for cells whose size is not known before they are read."""

_SPLITS = re.compile(
    r"indices|offsets|lengths|(episode|ep|traj|trajectory)(lengths?|lens?|offsets?|starts?|ends?|boundaries)(idxs?|indices)?"
)


class Sliceable(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype: ...
    def __getitem__(self, rows: slice, /) -> np.ndarray: ...


Opener = Callable[[str], Sliceable]


class View(NamedTuple):
    """How a stored array gives a row a step.

    One with an extra row an episode gives the row "before" each step, the row "after" it, or only the "final" row, on
    the episode's last step. One with a row for each of the "episodes" is set on their last steps.
    """

    array: str
    rows: Literal["steps", "before", "after", "final", "episodes"]


@dataclasses.dataclass(frozen=True)
class Group:
    """Arrays that belong together."""

    prefix: str
    steps: int
    views: dict[str, View]
    splits: np.ndarray
    """The rows at which later episodes start, where an array of offsets gives them."""


class NamedArrays(FileSource):
    groups: list[Group]
    labels: list[str] | None = None

    @abc.abstractmethod
    def opened(self) -> contextlib.AbstractContextManager[Opener]:
        """A way to open arrays by their full names."""

    def survey(self, prefix: str, names: list[str], open_array: Opener, wanted: Wanted) -> Group:
        """Sort a group's arrays by how their rows relate to the rewards'."""
        shapes = {name: open_array(prefix + name).shape or () for name in names}
        rewards = [name for name in wanted.candidates("reward", names) if shapes[name]]
        if not rewards:
            return Group(prefix, 0, {name: View(name, "steps") for name in names}, np.zeros(0, int))
        steps = open_array(prefix + rewards[0]).shape[0]

        splits, views = np.zeros(0, int), {}
        for name in names:
            # As long as the rewards, it is a column. imitation's `indices` is always shorter.
            is_short = len(shapes[name]) == 1 and shapes[name] != (steps,)
            if is_short and _SPLITS.fullmatch(plain(name)) and name not in wanted.ignored:
                splits = np.union1d(splits, self._splits(name, open_array(prefix + name)[:], steps))
                self.grouped = True
                del shapes[name]
        episodes = len(splits) + 1
        for name, shape in shapes.items():
            if shape[:1] == (steps,):
                views[name] = View(name, "steps")
            elif shape[:1] == (steps + episodes,):
                views[name] = View(name, "before")
                following = f"next_{name}"
                if following not in shapes:
                    # Where a flag ends an episode sooner, the next row's value is not its successor's.
                    views[following] = View(name, "final" if wanted.candidates("value", [name]) else "after")
            elif shape == (episodes,) and self.grouped and wanted.candidates("terminated", [name]):
                views[name] = View(name, "episodes")
            elif name.endswith(f"/{rewards[0]}"):
                raise Refusal(
                    f"{self.path}: /{prefix}{rewards[0]} and /{prefix}{name} could each be the steps' rewards. "
                    "Rename the one that is not."
                )
            else:
                self.unfit[name] = f"expected a row for each of {steps} steps, but its shape is {shape}"
        return Group(prefix, steps, views, splits)

    def settle(self, groups: list[Group]) -> None:
        self.groups = groups
        names = dict.fromkeys(name for group in groups for name in group.views)
        self.names = [name for name in names if name not in self.unfit]

    def read(self, names: Sequence[str], first_row: int, rows: int) -> Iterator[pa.Table]:
        with self.opened() as open_array:
            for number, group in enumerate(self.groups):
                views = {name: group.views[name] for name in names if name in group.views}
                arrays = {name: open_array(group.prefix + view.array) for name, view in views.items()}
                at_once = rows_at_once(rows, sum(map(_bytes_a_row, arrays.values())))
                for start in range(0, group.steps, at_once):
                    steps = np.arange(start, min(start + at_once, group.steps))
                    episodes = np.searchsorted(group.splits, steps, "right")
                    columns = dict.fromkeys(names, pa.nulls(len(steps)))
                    for name, view in views.items():
                        columns[name] = self._column(name, _values(arrays[name], view, group, steps, episodes))
                    if self.labels and not len(group.splits):
                        columns[GROUP] = pa.repeat(self.labels[number], len(steps))
                    elif self.labels:
                        columns[GROUP] = pa.array(np.char.add(f"{self.labels[number]}/", episodes.astype(str)))
                    elif self.grouped:
                        columns[GROUP] = pa.array(episodes)
                    yield pa.table(columns)

    def _splits(self, name: str, values: np.ndarray, steps: int) -> np.ndarray:
        are_lengths = "len" in plain(name)
        offsets = np.cumsum(values) if are_lengths else values
        rising = (np.diff(offsets.astype(float), prepend=0, append=steps) >= 0).all()
        # An array of last rows would be one short of offsets.
        falls_short = (are_lengths or "end" in plain(name)) and offsets[-1:].tolist() != [steps]
        if not rising or (offsets % 1).any() or falls_short:
            raise Refusal(
                f"{self.path}, column {name!r}: it looks like where episodes split, but does not fit {steps} steps. "
                f"If it is something else, add --ignore-column {shlex.quote(name)}."
            )
        return offsets[(offsets > 0) & (offsets < steps)].astype(int)

    def _column(self, name: str, values: np.ndarray) -> pa.Array:
        try:
            return _from_numpy(values)
        except (pa.ArrowException, UnicodeError) as error:
            raise Refusal(f"{self.path}, column {name!r}: its values cannot be read as a column: {error}") from None


class NpyMember:
    """An array in an archive. Slices must come in order, as going back would unpack it again."""

    def __init__(self, file: IO[bytes]) -> None:
        is_old = np.lib.format.read_magic(file) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if is_old else np.lib.format.read_array_header_2_0
        self.shape, self.by_column, self.dtype = read_header(file)
        self.file, self.start = file, file.tell()

    def __getitem__(self, rows: slice) -> np.ndarray:
        first, stop, _ = rows.indices(self.shape[0])
        width = math.prod(self.shape[1:]) * self.dtype.itemsize
        self.file.read(self.start + first * width - self.file.tell())
        data = self.file.read((stop - first) * width)
        return np.frombuffer(data, self.dtype).reshape(stop - first, *self.shape[1:])


class Npz(NamedArrays):
    def look(self, wanted: Wanted) -> None:
        with zipfile.ZipFile(self.path) as archive:
            names = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
        with self.opened() as open_array:
            for name in names:
                member = open_array(name)
                if member.dtype.hasobject:
                    self.unfit[name] = "it holds pickled objects, which are never loaded"
                elif member.by_column and math.prod(member.shape[1:]) > 1:
                    self.unfit[name] = "it is in Fortran order. Save np.ascontiguousarray of it"
            self.settle([self.survey("", [name for name in names if name not in self.unfit], open_array, wanted)])
        self.layout = "NPZ arrays, split by offsets (imitation)" if self.grouped else "NPZ arrays"

    @contextlib.contextmanager
    def opened(self) -> Iterator[Callable[[str], NpyMember]]:
        with zipfile.ZipFile(self.path) as archive, contextlib.ExitStack() as stack:
            yield lambda name: NpyMember(stack.enter_context(archive.open(f"{name}.npy")))


class Hdf5(NamedArrays):
    def look(self, wanted: Wanted) -> None:
        import h5py

        with h5py.File(self.path, "r") as file:
            members = self._members(list(_datasets(file, "", ())), wanted)
        with self.opened() as open_array:
            self.settle([self.survey(prefix, inner, open_array, wanted) for prefix, inner in members.items()])
        self.layout = "HDF5 arrays (D4RL)"
        if list(members) != [""]:
            self.layout = "HDF5, a group an episode (Minari, robomimic)"
            self.grouped, self.sparse, self.labels = True, True, _labels(list(members))

    @contextlib.contextmanager
    def opened(self) -> Iterator[Opener]:
        import h5py

        with h5py.File(self.path, "r") as file:
            yield file.__getitem__  # pyright: ignore[reportReturnType]

    def locate(self, row: int) -> str:
        if not self.labels:
            return super().locate(row)
        starts = [0, *itertools.accumulate(group.steps for group in self.groups)]
        number = bisect.bisect_right(starts, row) - 1
        return f"{self.path}, group /{self.groups[number].prefix[:-1]}, row {row - starts[number] + 1}"

    def _members(self, arrays: list[str], wanted: Wanted) -> dict[str, list[str]]:
        """For each outermost group that holds rewards, whatever its name, the arrays in and below it."""
        inner_names = list({inner for name in arrays for _, inner in _splittings(name)})
        rewards = set(wanted.candidates("reward", inner_names))
        holders = {prefix for name in arrays for prefix, inner in _splittings(name) if inner in rewards} or {""}
        members: dict[str, list[str]] = {}
        outside = []
        for name in arrays:
            prefix, inner = next((split for split in _splittings(name) if split[0] in holders), (None, name))
            if prefix is None:
                outside.append(name)
            else:
                members.setdefault(prefix, []).append(inner)

        columns = {name for inner in members.values() for name in inner}
        parents = {_parent(prefix) for prefix in members}
        for name in outside:
            for prefix, inner in _splittings(name):
                if prefix and inner in columns and _parent(prefix) in parents:
                    raise Refusal(
                        f"{self.path}, group /{prefix[:-1]}: it has {inner!r} as episodes do, but no rewards."
                    )
            self.unfit[f"/{name}"] = "it is in no group that holds rewards"
        return {prefix: members[prefix] for prefix in sorted(members, key=natural_order)} or {"": []}


def _datasets(group: "h5py.Group", prefix: str, above: "tuple[h5py.Group, ...]") -> Iterator[str]:
    """The path of every array. Links are followed, except back up."""
    import h5py

    for name, item in group.items():
        if isinstance(item, h5py.Dataset):
            yield prefix + name
        elif item is None:
            raise Refusal(f"{group.file.filename}: /{prefix}{name} is a link to something that is missing.")
        elif isinstance(item, h5py.Group) and item not in above:
            yield from _datasets(item, f"{prefix}{name}/", (*above, group))


def _splittings(name: str) -> Iterator[tuple[str, str]]:
    """Each way to see a path as a group's prefix and a name within it, outermost first."""
    yield "", name
    for slash in re.finditer("/", name):
        yield name[: slash.end()], name[slash.end() :]


def _parent(prefix: str) -> str:
    return prefix[:-1].rpartition("/")[0]


def _labels(prefixes: list[str]) -> list[str]:
    """Each group's number where that tells them apart, or else its name, or else its path."""
    paths = [prefix[:-1] for prefix in prefixes]
    names = [path.rpartition("/")[2] for path in paths]
    numbers = [str(int(found[0])) for name in names if (found := re.search(r"\d+$", name))]
    return next(labels for labels in (numbers, names, paths) if len(set(labels)) == len(paths))


def _values(array: Sliceable, view: View, group: Group, steps: np.ndarray, episodes: np.ndarray) -> np.ndarray:
    if view.rows == "steps":
        return array[steps[0] : steps[-1] + 1]
    ending = steps + 1 == np.append(group.splits, group.steps)[episodes]
    if view.rows == "episodes":
        flags = np.zeros(len(steps), array.dtype)
        flags[ending] = array[episodes[0] : episodes[0] + ending.sum()]
        return flags
    rows = steps + episodes + (view.rows != "before")
    values = array[rows[0] : rows[-1] + 1][rows - rows[0]]
    return np.where(ending, values.T, np.nan).T if view.rows == "final" else values


def _bytes_a_row(array: Sliceable) -> int:
    return math.prod(array.shape[1:]) * (VARIABLE_CELL_BYTES if array.dtype.hasobject else array.dtype.itemsize)


def _from_numpy(values: np.ndarray) -> pa.Array:
    """An Arrow array with a row for each entry of the first axis."""
    if values.ndim > 1:
        inner = _from_numpy(values.reshape(-1, *values.shape[2:]))
        return pa.FixedSizeListArray.from_arrays(inner, values.shape[1])
    if values.dtype.kind in "SO":
        cells = pa.array(values.tolist())
        with contextlib.suppress(pa.ArrowException):  # Bytes that are not text stay bytes.
            return cells.cast(pa.string())
        return cells
    return pa.array(values.astype(values.dtype.newbyteorder("="), copy=False))
