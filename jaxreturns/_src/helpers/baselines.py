"""Advantages without a critic: each score against the others in its group."""

from types import ModuleType
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from jax import Array
from jax.core import Tracer

from jaxreturns._src.axes import Shape
from jaxreturns._src.call import arrays, helper_call, shapes
from jaxreturns._src.call.arrays import Refusal, names_refusals
from jaxreturns._src.helpers import pools, whitening
from jaxreturns._src.helpers.primitives import AnyArray, blocks, empty, frozen, rows_of
from jaxreturns.types import Data

Baseline = Literal["mean", "leave_one_out"]
Scale = Literal["group", "batch", "none"]

_BASELINES, _SCALES = get_args(Baseline), get_args(Scale)


class Grouping(NamedTuple):
    """The checked settings of a call."""

    group_size: int | None
    baseline: Baseline
    scale: Scale
    ddof: int


@names_refusals
def group_advantages(
    scores: Data,
    *,
    groups: Data | None = None,
    group_size: int | None = None,
    mask: Data | None = None,
    baseline: Baseline = "mean",
    scale: bool | Scale = True,
    eps: float = 0,
    ddof: int = 1,
) -> Array:
    """One advantage a sequence, against the others in its group: `(score − baseline) / (deviation + eps)`.

    The defaults are GRPO (Shao et al., 2024). `baseline="leave_one_out", scale=False` is RLOO
    (Ahmadian et al., 2024). A group of one gives 0, and so does one whose scores all lie within 4 units
    in the last place of the largest: float64's for float64 input, and otherwise float32's.

    Args:
        scores: one a sequence. Axes beyond those of `groups`, or beyond the first with `group_size`,
            are columns, such as several rewards, and each is treated by itself.
        groups: ids in any order. On the host they may be strings. Give this or `group_size`.
        group_size: so many neighbours along the first axis make a group. Nothing is sorted.
        mask: one flag a sequence, or one a score. A masked score is not read, and its advantage is 0.
        baseline: subtract the group's `"mean"`, or the mean of its other members.
        scale: divide by the deviation of the `"group"` (or `True`), by that of all kept scores in the
            `"batch"`, or by `"none"` (or `False`).
        eps: only to match another library.
        ddof: the variance is divided by `count − ddof`.

    Returns:
        An array of the shape of `scores`.

    >>> print(group_advantages([1, 5, 3, 5], groups=["a", "b", "a", "b"], scale=False))
    [-1.  0.  1.  0.]
    >>> print(group_advantages([1, 2, 3, 0, 2, 4], group_size=3))
    [-1.  0.  1. -1.  0.  1.]
    """
    values, ids, kept, grouping = checked_groups(scores, groups, group_size, mask, baseline, scale, ddof)
    is_numbered = isinstance(ids, np.ndarray)
    if is_numbered:  # JAX has no strings, and would wrap long integers around.
        ids = _numbered(ids)
    return helper_call.run(
        _group_advantages,
        *(values, ids, kept, whitening.checked_eps(eps)),
        dtype=helper_call.result_dtype(values),
        like_first=True,
        grouping=grouping,
        is_numbered=is_numbered,
        ties_in=whitening.tie_dtype(values),
    )


def _numbered(ids: np.ndarray) -> np.ndarray:
    """Ids as numbers from 0 that are below their count. Those that are so already need no sorting."""
    if ids.dtype.kind not in "iu" or not ids.size or ids.min() < 0 or ids.max() >= ids.size:
        ids = np.unique(ids, return_inverse=True)[1]
    return ids.astype(np.int32)


def _group_advantages(
    xp: ModuleType,
    scores: AnyArray,
    ids: AnyArray,
    mask: AnyArray,
    eps: AnyArray,
    *,
    grouping: Grouping,
    is_numbered: bool,
    ties_in: np.dtype,
) -> AnyArray:
    if mask is not None and xp.ndim(mask):
        mask = mask.reshape(mask.shape + (1,) * (scores.ndim - mask.ndim))
    scores, kept = whitening.masked_floats(xp, scores, mask)
    if not scores.size:
        return xp.zeros_like(scores)
    if grouping.group_size is None:
        if not is_numbered:
            ids = _numbered(ids) if xp is np else xp.unique(ids, return_inverse=True, size=ids.size)[1]
        matrix = (ids.size, scores.size // ids.size)
        kept = None if kept is None else xp.broadcast_to(kept, scores.shape).reshape(matrix)
        peers = pools.by_number(xp, ids.ravel(), matrix[1])
        return _compare(peers, scores.reshape(matrix), kept, eps, grouping, ties_in).reshape(scores.shape)

    parts = [] if grouping.scale == "batch" else blocks(xp, scores, grouping.group_size)
    if not parts:
        return _among_neighbours(xp, scores, kept, eps, grouping, ties_in)
    advantages = empty(scores.shape, scores.dtype)
    for rows in parts:
        advantages[rows] = _among_neighbours(xp, scores[rows], rows_of(kept, rows), eps, grouping, ties_in)
    return advantages


def _among_neighbours(
    xp: ModuleType, scores: AnyArray, kept: AnyArray | None, eps: AnyArray, grouping: Grouping, ties_in: np.dtype
) -> AnyArray:
    def members_first(x: AnyArray) -> AnyArray:
        """As [member, group, column]. NumPy is slow to reduce a short axis unless that is the slowest in memory."""
        x = x.reshape(-1, grouping.group_size, scores.size // len(scores)).swapaxes(0, 1)
        return np.ascontiguousarray(x) if xp is np else x

    members = members_first(scores)
    kept = None if kept is None else members_first(xp.broadcast_to(kept, scores.shape))
    advantages = _compare(pools.along_axes(xp, members.shape, (0,)), members, kept, eps, grouping, ties_in)
    return advantages.swapaxes(0, 1).reshape(scores.shape)


def _compare(
    peers: pools.Pools, scores: AnyArray, kept: AnyArray | None, eps: AnyArray, grouping: Grouping, ties_in: np.dtype
) -> AnyArray:
    xp, centred = peers.xp, pools.centre(peers, scores, kept, ties_in)
    if grouping.scale == "group":
        entries, _, factor = pools.standardize(peers, centred, grouping.ddof, eps)
    else:
        # A tie gives 0, but keeps the gradient that any other group has.
        entries, factor = centred.entries, xp.ones_like(centred.count)
        entries -= xp.where(peers.spread(centred.tied), frozen(xp, entries), 0)
    if grouping.scale == "batch":
        batch = pools.along_axes(xp, scores.shape, tuple(range(scores.ndim - 1)))
        _, unit, inverse = pools.standardize(batch, pools.centre(batch, scores, kept, ties_in), grouping.ddof, eps)
        factor = factor * (inverse / unit)
    if grouping.baseline == "leave_one_out":
        factor = factor * (centred.count / xp.maximum(centred.count - 1, 1))
    return whitening.scaled(peers, entries, factor, kept)


def checked_groups(
    scores: Data,
    groups: Data | None,
    group_size: int | None,
    mask: Data | None,
    baseline: Baseline,
    scale: bool | Scale,
    ddof: int,
) -> tuple[Any, Any, Any, Grouping]:
    """The scores, the ids and the mask as arrays, and the settings."""
    arrays.require_choice("baseline", baseline, _BASELINES)
    if (groups is None) == (group_size is None):
        raise Refusal(
            f"got {'neither groups nor' if groups is None else 'both groups and'} group_size. Write only "
            "groups=..., with one id a sequence, or only group_size=... if so many neighbours make a group."
        )
    values, ids, kept = arrays.as_real("scores", scores), None, None
    shape = np.shape(values)
    if groups is None:
        group_size, by_sequence = _checked_size(group_size, shape), shape[:1]
    else:
        ids = helper_call.fetched_for(values, arrays.as_ids("groups", groups))
        by_sequence = ids.shape
        _require_leading(by_sequence, shape)
    if mask is not None:
        kept = helper_call.fetched_for(values, arrays.as_flags("mask", mask))
        if np.shape(kept) != by_sequence:
            shapes.require_fit("mask", np.shape(kept), "scores", shape)
    return values, ids, kept, Grouping(group_size, baseline, _checked_scale(scale), whitening.checked_ddof(ddof))


def _checked_scale(scale: Any) -> Scale:
    if isinstance(scale, str) and scale in _SCALES:
        return scale  # pyright: ignore[reportReturnType]
    if isinstance(scale, Tracer) or (isinstance(scale, int | np.bool_ | np.integer) and scale in (0, 1)):
        return "group" if arrays.static_bool("scale", scale) else "none"
    raise Refusal(f"scale is {scale!r}. Write True or 'group', 'batch', or False or 'none'.")


def _checked_size(group_size: Any, shape: Shape) -> int:
    size = arrays.static_integer("group_size", group_size)
    if size < 1:
        raise Refusal(f"group_size is {size} but must be at least 1.")
    if not shape or shape[0] % size:
        cure = "For groups of different sizes, write groups=... with one id a sequence"
        if shape[1:] == (size,):
            cure = "If each row is a group, pass scores.ravel()"
        raise Refusal(f"group_size is {size}, which does not divide the first axis of scores, {shape}. {cure}.")
    return size


def _require_leading(ids: Shape, scores: Shape) -> None:
    if ids == scores or (ids and ids == scores[: len(ids)]):
        return
    cure = "Give one id a sequence, and put any columns of scores on its last axes"
    if len(ids) == 2 and ids == (*scores[:1], 1):
        cure = "Write groups=groups[:, 0], which keeps any columns apart"
    elif len(scores) == 2 and ids == scores[1:]:
        cure = "Columns go last: pass scores.T"
    raise Refusal(f"groups has shape {ids} but scores has {scores}. {cure}.")
