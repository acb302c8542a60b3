"""Joining the pieces of each episode across chunks."""

import bisect
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxreturns._src.estimators.linear import linear_recurrence
from jaxreturns.files.chunks import PIECE, Chunk
from jaxreturns.files.padded import call_padded

PIECES_AT_ONCE = 1 << 17

_OPAQUE = np.dtype((np.void, PIECE.itemsize))  # NumPy copies plain bytes far faster than fields.


def link(chunks: Sequence[Chunk], join: Callable[[np.ndarray, np.ndarray], None]) -> None:
    """Let `join` fill in the pieces of ids that are in several chunks, sorted by id and then by chunk.

    It is told which continue the one before. It sees one range of keys at a time, so memory does
    not grow with the number of episodes.
    """
    ranges = math.ceil(sum(chunk.pieces for chunk in chunks) / PIECES_AT_ONCE)
    for number in range(ranges):
        bounds = [(edge << 64) // ranges for edge in (number, number + 1)]
        found = [_keys_within(chunk, bounds) for chunk in chunks]
        places, keys = np.concatenate([x for x, _ in found]), np.concatenate([x for _, x in found])
        owners = np.repeat(np.arange(len(chunks)), [len(x) for x, _ in found])
        order = np.lexsort(keys.T)
        continues = np.append(False, (keys[order[1:]] == keys[order[:-1]]).all(axis=1))[: len(order)]
        shared = continues | np.roll(continues, -1)
        owners, places = owners[order[shared]], places[order[shared]]

        by_owner = np.argsort(owners, kind="stable")
        shares = [own for own in np.split(by_owner, np.flatnonzero(np.diff(owners[by_owner])) + 1) if len(own)]
        pieces = np.empty(len(places), _OPAQUE)
        for own in shares:
            pieces[own] = chunks[int(owners[own[0]])].open_pieces().view(_OPAQUE)[places[own]]
        if shares:
            join(pieces.view(PIECE), continues[shared])
        for own in shares:
            chunks[int(owners[own[0]])].open_pieces().view(_OPAQUE)[places[own]] = pieces[own]


def _keys_within(chunk: Chunk, bounds: list[int]) -> tuple[np.ndarray, np.ndarray]:
    keys = np.asarray(chunk.open_pieces())["key"]
    places = np.arange(*(bisect.bisect_left(keys[:, 0], bound, key=int) for bound in bounds))
    return places, keys[places]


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
