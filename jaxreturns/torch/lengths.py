"""Few compilations for sequence lengths that change with every batch, where a call goes through XLA."""

import collections
import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch  # pyright: ignore[reportMissingImports]

from jaxreturns._src.backends import cpu
from jaxreturns.torch.crossing import through_jax
from jaxreturns.torch.host_tensors import on_the_host
from jaxreturns.types import NStep

EXACT_LENGTHS = 3
"""So many lengths of an axis are compiled as they are. Later ones are padded to a power of two."""

SHORTEST = 64


def with_few_lengths(
    function: Callable[..., Any], owner: str = "rewards", forwards: bool = False, masked: bool = False
) -> Callable[..., Any]:
    """`function` for tensors. Padding goes where it is solved last, so no real row depends on it.

    Args:
        function: has per-step arguments of the same rank as the one called `owner`.
        forwards: it runs forwards in time.
        masked: it looks at every row, so the padding needs a mask.
    """
    crossed, names = through_jax(function), list(inspect.signature(function).parameters)
    seen: dict[int, set[int]] = collections.defaultdict(set)

    def padded_length(axis: int, length: int) -> int:
        if len(seen[axis]) < EXACT_LENGTHS:
            seen[axis].add(length)
        return length if length in seen[axis] or length < 2 else max(SHORTEST, 1 << (length - 1).bit_length())

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(names, args, strict=False), **kwargs)
        first = given.get(owner)
        on_the_kernel = "backend" in names and given.get("backend", "auto") in cpu.NAMES
        if not isinstance(first, torch.Tensor) or (first.is_cpu and on_the_kernel):
            return crossed(*args, **kwargs)
        shape = tuple(first.shape)
        axes = _varying_axes(given.get("time_axis"), len(shape)) if "time_axis" in names else range(len(shape))
        spare = {axis: extra for axis in axes if (extra := padded_length(axis, shape[axis]) - shape[axis])}
        if not spare:
            return crossed(*args, **kwargs)

        in_front = not forwards and given.get("reverse", True)
        if masked:
            given["mask"] = _full_mask(given.get("mask"), first)
        try:
            padded = jax.tree.map(
                lambda x: _pad(x, shape, spare, in_front), given, is_leaf=lambda x: isinstance(x, list)
            )
            positional = [padded.pop(name) for name in names[: len(args)]]
            results = crossed(*positional, **padded)
        except ValueError:
            return crossed(*args, **kwargs)  # Its refusal speaks of the shapes that were given.

        if isinstance(results, NStep):
            results = results._replace(index=(results.index - sum(spare.values())) * (results.steps > 0))
        rows = tuple(slice(-n, None) if in_front and n else slice(n) for n in shape)
        return jax.tree.map(lambda y: y[rows].contiguous() if y.ndim == len(shape) else y, results)

    return on_the_host(function, call, differentiable=True)


def _varying_axes(time_axis: Any, rank: int) -> list[int]:
    axis = 0 if time_axis is None and rank == 1 else time_axis
    return [axis % rank] if isinstance(axis, int) and -rank <= axis < rank else []


def _full_mask(mask: Any, like: Any) -> Any:
    mask = torch.as_tensor(True if mask is None else mask, device=like.device)
    fits = mask.ndim in (0, like.ndim) and all(n in (1, m) for n, m in zip(mask.shape, like.shape, strict=False))
    return mask.expand(like.shape) if fits else mask


def _pad(x: Any, shape: tuple[int, ...], spare: dict[int, int], in_front: bool) -> Any:
    if np.ndim(x) != len(shape):
        return x
    sizes = np.shape(x)
    if any(sizes[axis] not in (1, shape[axis]) for axis in spare):
        raise ValueError("The shapes differ, and padding might hide that.")
    extras = [spare.get(axis, 0) * (size > 1) for axis, size in enumerate(sizes)]
    widths = [(extra, 0) if in_front else (0, extra) for extra in extras]
    if isinstance(x, torch.Tensor):
        return torch.nn.functional.pad(x, [edge for pair in reversed(widths) for edge in pair])
    return np.pad(x, widths)
