"""`continuous_discount` for tensors, which is only noted until an estimator is called."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch  # pyright: ignore[reportMissingImports]
from jax import tree_util


@tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Deferred:
    """A call that is made after the crossing, so that its tensors stay in autograd's graph."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    function: Callable[..., Any] = dataclasses.field(metadata={"static": True})


def deferred(function: Callable[..., Any]) -> Callable[..., Deferred]:
    signature = inspect.signature(function)

    @functools.wraps(function)
    def record(*args: Any, **kwargs: Any) -> Deferred:
        if not torch.compiler.is_compiling():
            signature.bind(*args, **kwargs)
        return Deferred(args, kwargs, function)

    return record
