"""Few compilations for lengths and batch sizes that keep changing, where a call goes through XLA."""

import collections
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import torch  # pyright: ignore[reportMissingImports]
from torch import Tensor  # pyright: ignore[reportMissingImports]

from jaxreturns.types import NStep

EXACT_SIZES = 3
"""So many sizes of an axis are compiled as they are. Later ones are padded to a power of two."""

SMALLEST = 64

Arguments = dict[str, Any]


class Padding(NamedTuple):
    """How to add rows to a function's arguments. They go where they are solved last, so no real row reads them."""

    owner: str = "rewards"
    """The argument that sets the shape."""
    forwards: bool = False
    """Whether it runs forwards in time."""
    masked: bool = False
    """Whether it looks at every row, so that padding needs a mask."""

    def in_front(self, given: Arguments) -> bool:
        return not self.forwards and bool(given.get("reverse", True))


class FewShapes:
    """Pads the calls of one function. `has_time` says whether it takes `time_axis`."""

    def __init__(self, padding: Padding, has_time: bool) -> None:
        self.padding, self.has_time = padding, has_time
        self.seen: dict[int, set[int]] = collections.defaultdict(set)

    def call(self, function: Callable[..., Any], given: Arguments) -> Any:
        first = given.get(self.padding.owner)
        # Padding would move packed sequences away from their offsets.
        if not isinstance(first, Tensor) or given.get("offsets") is not None:
            return function(**given)
        shape = tuple(first.shape)
        time_axis = find_time_axis(given.get("time_axis"), len(shape)) if self.has_time else None
        extras = [self._padded_size(axis, size) - size for axis, size in enumerate(shape)]
        if not any(extras) or (self.has_time and time_axis is None):
            return function(**given)

        # Each axis's real size, and the rows before and after.
        front = time_axis if self.padding.in_front(given) else None
        axes = [
            (n, extra, 0) if d == front else (n, 0, extra)
            for d, (n, extra) in enumerate(zip(shape, extras, strict=True))
        ]
        by_rank = {len(shape): axes}
        if time_axis is not None:
            by_rank[len(shape) - 1] = axes[:time_axis] + axes[time_axis + 1 :]

        masked = given | {"mask": full_mask(given.get("mask"), first)} if self.padding.masked else given
        try:
            padded = jax.tree.map(lambda x: _pad(x, by_rank), masked, is_leaf=lambda x: isinstance(x, list))
            results = function(**padded)
        except ValueError:
            return function(**given)  # Its refusal speaks of the shapes that were given.
        return jax.tree.map(lambda y: _trim(y, by_rank), counted_from(0 if front is None else extras[front], results))

    def _padded_size(self, axis: int, size: int) -> int:
        if len(self.seen[axis]) < EXACT_SIZES:
            self.seen[axis].add(size)
        return size if size in self.seen[axis] or size < 2 else max(SMALLEST, 1 << (size - 1).bit_length())


def find_time_axis(time_axis: Any, rank: int) -> int | None:
    """`None` if the function will refuse it."""
    axis = 0 if time_axis is None and rank == 1 else time_axis
    return axis % rank if isinstance(axis, int) and -rank <= axis < rank else None


def counted_from(first_row: Any, results: Any) -> Any:
    """`results`, with any row numbers in them counted from the first real row."""
    if not isinstance(results, NStep):
        return results
    return results._replace(index=(results.index - first_row) * (results.steps > 0))


def full_mask(mask: Any, like: Tensor) -> Tensor:
    mask = torch.as_tensor(True if mask is None else mask, device=like.device)
    fits = mask.ndim in (0, like.ndim) and all(n in (1, m) for n, m in zip(mask.shape, like.shape, strict=False))
    return mask.expand(like.shape) if fits else mask


Axes = list[tuple[int, int, int]]


def _pad(x: Any, by_rank: dict[int, Axes]) -> Any:
    if isinstance(x, tuple) or np.ndim(x) == 0 or np.ndim(x) not in by_rank:
        return x
    widths = []
    for size, (real, before, after) in zip(np.shape(x), by_rank[np.ndim(x)], strict=True):
        if size not in (1, real):
            raise ValueError("The shapes differ, and padding might hide that.")
        widths.append((before, after) if size > 1 else (0, 0))
    if isinstance(x, Tensor):
        return torch.nn.functional.pad(x, [edge for pair in reversed(widths) for edge in pair])
    return np.pad(x, widths)


def _trim(y: Tensor, by_rank: dict[int, Axes]) -> Tensor:
    return y[tuple(slice(before, before + real) for real, before, _ in by_rank[y.ndim])].contiguous()
