"""`jaxreturns.adapters` for tensors."""

from jaxreturns import adapters
from jaxreturns.torch.lengths import Padding
from jaxreturns.torch.wrapper import for_tensors

next_values = for_tensors(adapters.next_values, Padding(owner="values"))
reset_mask = for_tensors(adapters.reset_mask, Padding(owner="terminated", forwards=True))
ends_from_starts = for_tensors(adapters.ends_from_starts, Padding(owner="starts"))
place_scores = for_tensors(adapters.place_scores, Padding(owner="mask"))
