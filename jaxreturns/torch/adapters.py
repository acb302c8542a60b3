"""`jaxreturns.adapters` for tensors."""

import functools
from typing import Any

from jaxreturns import adapters
from jaxreturns.torch.crossing import for_tensors
from jaxreturns.torch.lengths import with_few_lengths

next_values = with_few_lengths(adapters.next_values, owner="values")
reset_mask = with_few_lengths(adapters.reset_mask, owner="terminated", forwards=True)
ends_from_starts = with_few_lengths(adapters.ends_from_starts, owner="starts")
ends_from_ids = with_few_lengths(adapters.ends_from_ids, owner="ids")
ends_from_offsets = for_tensors(adapters.ends_from_offsets, differentiable=False)

_place_padded = with_few_lengths(adapters.place_scores, owner="mask")
_place_packed = for_tensors(adapters.place_scores)


@functools.wraps(adapters.place_scores)
def place_scores(*args: Any, **kwargs: Any) -> Any:
    # Rows of padding in front would move the sequences away from their offsets.
    return (_place_padded if kwargs.get("offsets") is None else _place_packed)(*args, **kwargs)
