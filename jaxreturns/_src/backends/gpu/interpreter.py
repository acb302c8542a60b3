"""The kernel on a CPU, for tests: Pallas's interpreter, with stand-ins for what it cannot run.

Pallas's race detector sees a program as one thread. So the stand-ins count the writes themselves:
each element of a result must be written exactly once, and each access be aligned and within bounds.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax, pallas
from jax._src.pallas.mosaic_gpu.interpret.interpret_pallas_call import reset_gpu_interpret_mode_state
from jax.pallas import mosaic_gpu as plgpu

from jaxreturns._src.backends.gpu.machine import SHARED, Body, Machine, Ref
from jaxreturns._src.backends.gpu.plan import THREADS

_QUICKLY: Any = {"xla_backend_optimization_level": 0}
_one_at_a_time = threading.Lock()  # The interpreter's memory is global.


class Interpreter(Machine):
    interpret = plgpu.InterpretGPUParams(detect_races=True, on_race="raise", uninitialized_memory="zero")

    def launch(self, body: Body, programs: int, inputs: Sequence[Array], outputs: Sequence[Any]) -> Sequence[Array]:
        # Each program writes to its own copy of a result, and counts its writes. Illegal ones go to a last cell.
        copies = [jax.ShapeDtypeStruct((programs, x.size + 1), dtype) for x in outputs for dtype in (x.dtype, np.int32)]

        def on_copies(number: Array, inputs: Sequence[Ref], copies: Sequence[Ref], shared: Ref) -> None:
            own = [ref.at[number] for ref in copies]
            body(number, inputs, list(zip(own[::2], own[1::2], strict=True)), shared)

        # The interpreter has ordered effects, which a program cannot gain once it is being lowered.
        # So it is a program of its own, which knows nothing of the caller's mesh, and is called back.
        launch = jax.jit(lambda *inputs: Machine.launch(self, on_copies, programs, inputs, copies))
        types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs]
        with ThreadPoolExecutor(1) as elsewhere:
            compiled = elsewhere.submit(lambda: launch.lower(*types).compile(_QUICKLY)).result()
        return jax.pure_callback(functools.partial(_call, compiled), list(outputs), *inputs)

    def scalar(self, ref: Ref) -> Array:
        return ref[...][0]

    def load(self, ref: Ref, places: Array, run: int = 1) -> Array:
        places, illegal = _runs(places, run, ref.size)
        # One illegal place moves the whole read out of bounds, where the interpreter raises.
        return ref[pallas.ds(illegal.any().astype(jnp.int32), ref.size)][places]

    def store(self, ref: Ref, places: Array, x: Array, wanted: Array, run: int = 1) -> None:
        values, writes = ref
        size = values.size - 1
        places, illegal = _runs(places, run, size)
        places = jnp.where(_first_of_run(wanted, run), jnp.where(illegal, size, places), size + 1)
        values[...] = values[...].at[places].set(x, mode="drop")
        writes[...] = writes[...].at[places].add(1, mode="drop")

    def shuffle(self, x: Array, distance: int) -> Array:
        return x.reshape(-1, 2, distance)[:, ::-1].reshape(x.shape)


class Unchecked(Interpreter):
    """The same programs one after another in plain JAX, for where callbacks cannot go.

    XLA's partitioner allows none, and those of the interpreter do not see a local `enable_x64`.
    """

    def launch(self, body: Body, programs: int, inputs: Sequence[Array], outputs: Sequence[Any]) -> Sequence[Array]:
        def each_program(refs: list[Ref]) -> None:
            lax.fori_loop(0, programs, lambda number, _: body(number, inputs, refs[:-1], refs[-1]), None)

        return pallas.run_state(each_program)([jnp.zeros(x.shape, x.dtype) for x in (*outputs, SHARED)])[:-1]

    def spread(self, x: Array, size: int = THREADS) -> Array:
        return jnp.broadcast_to(x, (size,))

    def threads(self) -> Array:
        return lax.iota(jnp.int32, THREADS)

    def publish(self, shared: Ref, x: Array) -> None:
        shared[: x.size] = x

    def load(self, ref: Ref, places: Array, run: int = 1) -> Array:
        return ref[...][_runs(places, run, ref.size)[0]]

    def store(self, ref: Ref, places: Array, x: Array, wanted: Array, run: int = 1) -> None:
        places = jnp.where(_first_of_run(wanted, run), _runs(places, run, ref.size)[0], ref.size)
        ref[...] = ref[...].at[places].set(x, mode="drop")


def _call(compiled: Callable[..., Any], *inputs: Any) -> list[np.ndarray]:
    with _one_at_a_time:
        reset_gpu_interpret_mode_state()  # A launch that failed may have left some.
        copies = jax.device_get(compiled(*jax.device_get(inputs)))
    return [_merge(values, writes) for values, writes in zip(copies[::2], copies[1::2], strict=True)]


def _merge(values: np.ndarray, writes: np.ndarray) -> np.ndarray:
    """One result from every program's copy of it."""
    counts = writes.sum(0)
    if counts[-1]:
        raise RuntimeError("a store was misaligned or out of bounds")
    if counts.max() > 1:
        raise RuntimeError(f"race detected: element {counts.argmax()} was written {counts.max()} times")
    if not counts[:-1].all():
        raise RuntimeError(f"element {counts.argmin()} was never written")
    return np.take_along_axis(values, writes.argmax(0)[None], 0)[0, :-1]


def _first_of_run(x: Array, run: int) -> Array:
    return x if run == 1 else jnp.repeat(x.reshape(-1, run, THREADS)[:, :1], run, axis=1).ravel()


def _runs(places: Array, run: int, size: int) -> tuple[Array, Array]:
    """Where the card would go, looking only at the first place of each run, and where that is illegal."""
    first = _first_of_run(places, run)
    illegal = (first < 0) | (first + run > size) | (first % run != 0)
    return first + lax.iota(jnp.int32, places.size) // THREADS % run, illegal
