"""Joining the pieces of each episode across chunks."""

import bisect
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxreturns.estimators.linear import linear_recurrence
from jaxreturns.files.chunks import Chunk
from jaxreturns.files.padded import call_padded

PIECES_AT_ONCE = 1 << 17


def link(chunks: Sequence[Chunk], join: Callable[[np.ndarray, np.ndarray], None]) -> None:
    """Let `join` fill in all pieces, sorted by id and then by chunk, given which continue the one before.

    It sees one range of keys at a time, so memory does not grow with the number of episodes.
    """
    ranges = math.ceil(sum(chunk.pieces for chunk in chunks) / PIECES_AT_ONCE)
    for number in range(ranges):
        bounds = [(edge << 64) // ranges for edge in (number, number + 1)]
        shares, parts = [], []
        for chunk in chunks:
            stored = chunk.open_pieces()
            shares.append(slice(*(bisect.bisect_left(stored["key"][:, 0], bound, key=int) for bound in bounds)))
            parts.append(np.array(stored[shares[-1]]))
        pieces = np.concatenate(parts)
        order = np.lexsort(pieces["key"].T)
        ordered = pieces[order]
        join(ordered, np.append(False, (ordered["key"][1:] == ordered["key"][:-1]).all(axis=1))[: len(order)])
        pieces[order] = ordered
        stops = np.cumsum([len(part) for part in parts])
        for chunk, share, joined in zip(chunks, shares, np.split(pieces, stops[:-1]), strict=True):
            chunk.open_pieces()[share] = joined


def meet_neighbours(pieces: Any, continues: np.ndarray) -> None:
    """Tell each piece of the row before its first and the row after its last."""
    later = np.flatnonzero(continues)
    pieces["before"][later], pieces["after"][later - 1] = pieces["last"][later - 1], pieces["first"][later]


def pass_values(pieces: Any, continues: np.ndarray) -> None:
    """Solve the recurrence over the pieces' spans, to find what reaches each from its neighbour."""
    later = np.flatnonzero(continues)
    for reverse, names in ((True, ("returns", "advantages", "complete")), (False, ("step", "total", "episode"))):
        sender, receiver = (later, later - 1) if reverse else (later - 1, later)
        alone = ~(np.roll(continues, -1) if reverse else continues)
        for name in names:
            span = pieces[name]
            operands = {"a": span["gain"], "b": span["offset"], "cut": span["cut"] | alone}
            span["incoming"][receiver] = call_padded(linear_recurrence, operands, reverse=reverse)[sender]
