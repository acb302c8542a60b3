"""What the back ends compile to on an H100: launches, bytes moved, register spills and compile time.

    pip install -e ".[cuda]"
    python benchmarks/compiled.py

It needs no GPU and runs nothing. The exit status is 1 if a target is missed.
"""

import argparse
import dataclasses
import functools
import inspect
import math
import os
import re
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import topologies

import jaxreturns as jr
from jaxreturns._src.backends.gpu.plan import make_plan

# An H100 SXM, as XLA's GpuTargetConfigProto in text form.
H100 = f"""
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
runtime_version {{ major: 13 }}
dnn_version_info {{ major: 9 minor: 7 }}
gpu_device_info {{
  cuda_compute_capability {{ major: 9 }}
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  block_dim_limit_x: {2**31 - 1}  block_dim_limit_y: {2**16 - 1}  block_dim_limit_z: {2**16 - 1}
  registers_per_block_limit: {2**16}  registers_per_core_limit: {2**16}
  shared_memory_per_block: {48 << 10}  shared_memory_per_block_optin: {227 << 10}  shared_memory_per_core: {228 << 10}
  l2_cache_size: {50 << 20}  device_memory_size: {79 << 30}  memory_bandwidth: {3352 * 10**9}
}}
"""

ESTIMATORS = ["discounted_returns", "gae", "lambda_returns", "vtrace", "retrace", "linear_recurrence"]
BACKENDS = ["scan", "associative_scan", "blocked", "kernel"]
GAE_SIZES = [(8, 32768), (128, 4096), (1001, 777), (2048, 64), (4096, 4096), (32768, 64), (30001, 5), (65536, 256)]
OTHER_SIZES = [(128, 4096), (1001, 777)]


class Case(NamedTuple):
    estimator: str
    steps: int
    batch: int
    time_axis: int
    inputs: str = "next_values"
    """`next_values` with both flags, `last_value` with one, `bfloat16`, or `everything`: a mask and Δt as well."""

    @property
    def shape(self):
        return (self.batch, self.steps) if self.time_axis else (self.steps, self.batch)


@dataclasses.dataclass
class Cost:
    launches: int = 0
    bytes: int = 0
    loops: int = 0
    floor: int = 0
    """The bytes of the inputs and results."""
    spilled: int | None = None
    registers: int | None = None
    seconds: float = 0


def cases():
    for axis in (0, 1):
        for size in GAE_SIZES:
            yield Case("gae", *size, axis), BACKENDS
        for size in [(128, 4096), (32768, 64)]:
            for inputs in ("last_value", "bfloat16", "everything"):
                yield Case("gae", *size, axis, inputs), ["blocked", "kernel"]
        for name in ESTIMATORS:
            if name != "gae":
                for size in OTHER_SIZES:
                    yield Case(name, *size, axis), ["scan", "blocked", "kernel"]
                yield Case(name, 30001, 40, axis, "everything"), ["kernel"]
        yield Case("gae", 32768, 2048, axis, "last_value"), ["blocked", "kernel"]
    yield Case("gae", 10**8, 1, 0), ["blocked", "kernel"]


def arguments(case, device):
    """The arrays of a call, as shapes on `device`."""
    sharding = jax.NamedSharding(jax.sharding.Mesh([device], "card"), jax.P())
    floats = ["rewards", "values", "q_values", "log_ratios", "a", "b"]
    flags = ["terminated", "cut"] + ["mask"] * (case.inputs == "everything")
    accepted = {*inspect.signature(getattr(jr, case.estimator)).parameters}
    shapes = {}
    if case.inputs in ("last_value", "everything") and "last_value" in accepted:
        shapes["last_value"] = ((case.batch,), "float32")
    else:
        floats, flags = [*floats, "next_values"], [*flags, "truncated"]
        accepted -= {"values"} if case.estimator == "lambda_returns" else set()
    if case.inputs == "everything" and "gamma" in accepted:
        floats, accepted = [*floats, "dt"], accepted | {"dt"}
    shapes |= dict.fromkeys(floats, (case.shape, "bfloat16" if case.inputs == "bfloat16" else "float32"))
    shapes |= dict.fromkeys(flags, (case.shape, "bool")) | dict.fromkeys(["gamma", "lam"], ((), "float32"))
    return {key: jax.ShapeDtypeStruct(*x, sharding=sharding) for key, x in shapes.items() if key in accepted}


def call(case, backend, arrays):
    if backend == "associative_scan":
        return associative_gae(**arrays, axis=case.time_axis)
    if "dt" in arrays:
        arrays["gamma"] = jr.continuous_discount(arrays.pop("dt"), rate=0.1, reward_kind="rate", rule="hold")
    return getattr(jr, case.estimator)(**arrays, time_axis=case.time_axis, backend=backend)


def associative_gae(rewards, values, next_values, terminated, truncated, gamma, lam, axis):
    """The usual way to write GAE without a loop."""
    errors = rewards + gamma * jnp.where(terminated, 0, next_values) - values
    gains = jnp.where(terminated | truncated, 0, gamma * lam)
    _, advantages = jax.lax.associative_scan(
        lambda later, row: (row[0] * later[0], row[1] + row[0] * later[1]), (gains, errors), reverse=True, axis=axis
    )
    return advantages, advantages + values


def measure(case, backend, device):
    function, arrays = jax.jit(functools.partial(call, case, backend)), arguments(case, device)
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(MOSAIC_GPU_DUMP_TO=folder)
        start = time.perf_counter()
        compiled = function.lower(arrays).compile()
        seconds = time.perf_counter() - start
        assembler = "".join(path.read_text() for path in Path(folder).glob("*.ptxas"))

    cost = Module(compiled.as_text()).cost()
    cost.seconds = seconds
    cost.floor = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves((arrays, compiled.out_info)))
    if assembler:
        cost.spilled = sum(map(int, re.findall(r"(\d+) bytes spill stores", assembler)))
        cost.registers = max(map(int, re.findall(r"Used (\d+) registers", assembler)))
    return cost


class Instruction(NamedTuple):
    size: int
    kind: str
    operands: list[str]
    text: str

    def target(self, key):
        return re.search(rf"{key}=%([\w.-]+)", self.text)[1]


class Module:
    """Optimised HLO. A launch counts each operand and result once, or the part of it that is sliced or updated."""

    FREE = ("parameter", "constant", "tuple", "get-tuple-element", "bitcast")

    def __init__(self, text):
        self.computations = {}
        for entry, name, body in re.findall(r"^(ENTRY )?%([\w.-]+) [^\n]*\{\n(.*?)^\}", text, re.M | re.S):
            lines = re.findall(r"%([\w.-]+) = (.*?) ([a-z-]+)\((.*?)\)(.*)", body)
            self.computations["entry" if entry else name] = {
                result: Instruction(size_of(shape), kind, re.findall(r"%([\w.-]+)", operands), rest)
                for result, shape, kind, operands, rest in lines
            }

    def cost(self, name="entry"):
        total, body = Cost(), self.computations[name]
        for key, x in body.items():
            if x.kind in ("while", "call"):
                # A loop's condition is not counted: XLA skips it when it knows the number of trips.
                inner = self.cost(x.target("body" if x.kind == "while" else "to_apply"))
                times = int(re.search(r'"known_trip_count":\{"n":"(\d+)"', x.text)[1]) if x.kind == "while" else 1
                total.launches += times * inner.launches
                total.bytes += times * inner.bytes
                total.loops += inner.loops + (x.kind == "while")
            elif x.kind not in self.FREE and not x.kind.endswith("-done"):
                result = next(y for y in body.values() if key in y.operands) if x.kind.endswith("-start") else x
                total.launches += 1
                total.bytes += result.size + sum(body[operand].size for operand in x.operands)
                total.bytes -= self.untouched(x.target("calls")) if x.kind.startswith("fusion") else 0
        return total

    def untouched(self, name):
        """The bytes of a fusion's operands and results that it neither reads nor writes."""
        body = self.computations[name]

        def read(source):
            for name, x in body.items():
                if source not in x.operands:
                    continue
                if x.kind == "bitcast":
                    yield from read(name)
                elif x.kind != "dynamic-update-slice" or x.operands[0] != source:
                    yield x.size if x.kind in ("slice", "dynamic-slice") else body[source].size

        unread = sum(max(0, x.size - sum(read(name))) for name, x in body.items() if x.kind == "parameter")
        return unread + sum(
            x.size - body[x.operands[1]].size for x in body.values() if x.kind == "dynamic-update-slice"
        )


def size_of(shape):
    return sum(
        int(bits or 8) // 8 * math.prod(int(n) for n in sizes.split(",") if n)
        for bits, sizes in re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", shape)
    )


def missed_targets(case, backend, cost):
    targets = {}
    if backend == "kernel":
        targets["no spills"] = cost.spilled == 0
        if make_plan(case.shape, case.time_axis, reverse=True).chunks == 1:
            targets["one launch"] = cost.launches == 1
            targets["at most 1.15 times the bytes"] = cost.bytes <= 1.15 * cost.floor
        elif case.estimator == "gae":
            targets["at most three launches"] = cost.launches <= 3
    if backend == "blocked" and case.estimator == "gae":
        targets["no loop"] = cost.loops == 0
        if case.steps <= 32768:
            # Under a mask, finding each row's successor from last_value is a second recurrence.
            recurrences = 2 if case.inputs == "everything" else 1
            targets["at most 10 launches a recurrence"] = cost.launches <= 10 * recurrences
            targets["under 5 s to compile"] = cost.seconds < 5
    return [name for name, met in targets.items() if not met]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--backend", choices=BACKENDS, nargs="+", default=BACKENDS)
    parser.add_argument("--estimator", choices=ESTIMATORS, nargs="+", default=ESTIMATORS)
    options = parser.parse_args()

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)
    os.environ.update(MOSAIC_GPU_DUMP_PTXAS="1")
    [device] = topologies.get_topology_desc("h100", "cuda", target_config=H100, topology="1x1x1").devices

    row = "{:19}{:>15}  {:6}{:12}{:17}{:>9}{:>11}{:>8}{:>10}{:>8}{:>10}  {}".format
    headings = "launches", "bytes/step", "× floor", "registers", "spilled", "compile s", ""
    print(row("estimator", "steps × batch", "first", "inputs", "back end", *headings))
    misses = 0
    for case, backends in cases():
        for backend in backends:
            if backend not in options.backend or case.estimator not in options.estimator:
                continue
            cost = measure(case, backend, device)
            missed = missed_targets(case, backend, cost)
            misses += len(missed)
            labels = case.estimator, f"{case.steps} × {case.batch}", ("time", "batch")[case.time_axis], case.inputs
            moved = f"{cost.bytes / (case.steps * case.batch):.1f}", f"{cost.bytes / cost.floor:.2f}"
            assembled = ("" if x is None else x for x in (cost.registers, cost.spilled))
            verdict = "MISSED: " + ", ".join(missed) if missed else ""
            print(row(*labels, backend, cost.launches, *moved, *assembled, f"{cost.seconds:.1f}", verdict), flush=True)
    print(f"{misses} targets missed. Read from code compiled by jax {jax.__version__}; nothing was run.")
    return int(misses > 0)


if __name__ == "__main__":
    sys.exit(main())
