"""An estimator: a public function, what it asks of its arguments, and its maths."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxreturns._src.call import host_call, staged_call
from jaxreturns._src.call.arrays import Refusal, named_refusal
from jaxreturns._src.call.contract import Contract, Need
from jaxreturns._src.call.description import Definition, Maths
from jaxreturns._src.call.kinds import Kind


class Estimator:
    """`function` ends in `return THIS.run(locals())`.

    Args:
        function: the public function.
        maths: from `Steps`, and `n` if the function has it, to the results.
        needs: see `Contract`. There is no default, as a need left out could give a wrong result.
        own_kinds: see `Contract`.
        owner: see `Contract`.
        blanks_masked_rows: whether results are 0 on masked rows, whatever `maths` gives there.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        maths: Maths,
        *,
        needs: Sequence[Need],
        own_kinds: Mapping[str, Kind] | None = None,
        owner: str | None = None,
        blanks_masked_rows: bool = True,
    ) -> None:
        self.contract = Contract(function, needs, own_kinds, owner)
        self._definition = Definition(self.contract, maths, blanks_masked_rows)

    def run(self, arguments: Mapping[str, Any]) -> Any:
        try:
            results = host_call.run(self._definition, arguments)
            return staged_call.run(self._definition, arguments) if results is None else results
        except Refusal as refusal:
            raise named_refusal(self.contract.function, refusal) from None
