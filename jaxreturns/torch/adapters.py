"""`jaxreturns.adapters` for tensors."""

from jaxreturns import adapters
from jaxreturns.torch.lengths import with_few_lengths

next_values = with_few_lengths(adapters.next_values, owner="values")
reset_mask = with_few_lengths(adapters.reset_mask, owner="terminated", forwards=True)
ends_from_starts = with_few_lengths(adapters.ends_from_starts, owner="starts")
place_scores = with_few_lengths(adapters.place_scores, owner="mask")
