"""Sequences that are packed into one row, and the offsets that say where each lies."""

from types import ModuleType
from typing import Any

import jax
import numpy as np

from jaxreturns._src import host
from jaxreturns._src.axes import Shape
from jaxreturns._src.call import arrays, shapes
from jaxreturns._src.call.arrays import Refusal
from jaxreturns._src.helpers.primitives import AnyArray, as_bools, last_true_before, scattered
from jaxreturns.types import Data

_FROM_LENGTHS = "From the sequences' lengths, write offsets=np.cumsum([0, *lengths], dtype=int)"


def ends(xp: ModuleType, offsets: AnyArray, length: int) -> AnyArray:
    starts, stops = offsets[:-1].astype(np.int32), offsets[1:].astype(np.int32)
    return scattered(xp, xp.ones((), bool), stops - 1, stops > starts, length)


def place(xp: ModuleType, mask: AnyArray, scores: AnyArray, offsets: AnyArray, working: np.dtype) -> AnyArray:
    starts, stops = offsets[:-1].astype(np.int32), offsets[1:].astype(np.int32)
    rows = last_true_before(xp, as_bools(xp, mask), stops)
    return scattered(xp, xp.asarray(scores).astype(working), rows, rows >= starts, len(mask))


def checked_offsets(offsets: Data, length: int) -> Any:
    """`offsets` as an array. Its values are checked unless they are traced or on an accelerator."""
    bounds = arrays.as_real("offsets", offsets)
    if np.ndim(bounds) != 1 or not len(bounds) or bounds.dtype.kind not in "iu":
        raise Refusal(f"offsets must be a flat array of integers, one more than there are sequences. {_FROM_LENGTHS}.")
    if isinstance(bounds, jax.Array) and host.place_for([bounds]) is None:
        return bounds
    seen = np.asarray(bounds)
    if seen[0] != 0:
        raise Refusal(f"offsets starts at {seen[0]} but must start at 0. {_FROM_LENGTHS}.")
    if (falls := seen[1:] < seen[:-1]).any():
        raise Refusal(f"offsets falls after offsets[{falls.argmax()}]. {_FROM_LENGTHS}.")
    if seen[-1] > length:
        raise Refusal(f"offsets ends at {seen[-1]}, but there are only {length} rows.")
    return bounds if isinstance(bounds, jax.Array) else seen.astype(np.int32)


def checked_packing(offsets: Data, scores: Shape, mask: Shape, time_axis: int | None) -> Any:
    """`checked_offsets`, for scores and a mask of these shapes."""
    if len(mask) != 1:
        cure = " Pass mask.ravel()." if sum(size > 1 for size in mask) == 1 else " For padded rows, drop offsets."
        raise Refusal(f"mask has shape {mask}, but with offsets it must be flat.{cure}")
    shapes.find_time_axis("mask", mask, time_axis)
    bounds = checked_offsets(offsets, mask[0])
    if scores not in ((), (len(bounds) - 1,)):
        raise Refusal(f"scores has shape {scores}, but offsets has {len(bounds) - 1} sequences. Give one score each.")
    return bounds
