"""Compiling for a card that is not there. It takes JAX's CUDA packages, and no driver."""

import contextlib
import functools
import importlib.util
import os
import re
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax
from jax.experimental import topologies


class Card(NamedTuple):
    name: str
    major: int
    minor: int
    multiprocessors: int


CARDS = {
    "sm_80": Card("A100", 8, 0, 108),
    "sm_89": Card("L4", 8, 9, 58),
    "sm_90": Card("H100", 9, 0, 132),
    "sm_100": Card("B200", 10, 0, 148),
}
EMULATED = os.environ.get("JAXRETURNS_CARD", "sm_90")
"""One a process, as Mosaic keeps the assembler of the first card that it compiles for."""

# XLA's GpuTargetConfigProto in text form. Beyond a `Card`'s fields it is an H100 SXM, which only XLA's own code heeds.
DESCRIPTION = """
platform_name: "CUDA"
device_description_str: "NVIDIA {name}"
runtime_version {{ major: 13 }}
dnn_version_info {{ major: 9 minor: 7 }}
gpu_device_info {{
  cuda_compute_capability {{ major: {major} minor: {minor} }}
  core_count: {multiprocessors}  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448  shared_memory_per_core: 233472
  l2_cache_size: 52428800  device_memory_size: 84929347584  memory_bandwidth: 3352320000000
}}
"""


class Kernel(NamedTuple):
    ptx: str
    blocks: int
    threads: int
    shared_bytes: int
    parameters: list[int]
    """Which buffer each parameter points to, counting the inputs and then the outputs."""
    registers: int
    spilled_bytes: int


def has_compiler():
    return any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13))


@functools.cache
def device(architecture):
    description = DESCRIPTION.format(**CARDS[architecture]._asdict())
    return topologies.get_topology_desc(architecture, "cuda", target_config=description, topology="1x1x1").devices[0]


def lower(function, arguments, architecture):
    """`function` for that card, on a pytree of anything with a shape and a dtype."""
    card = device(architecture)
    sharding = jax.NamedSharding(jax.sharding.Mesh([card], "card"), jax.P())
    types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), arguments)
    traced = jax.jit(function).trace(types)
    with jax.default_device(card):  # Mosaic takes its architecture from the default device.
        return traced.lower()


@contextlib.contextmanager
def collecting_kernels():
    """A list that ends up with the kernels compiled meanwhile. Mosaic compiles each only once a process."""
    kernels = []
    with tempfile.TemporaryDirectory() as folder:
        with mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_TO=folder, MOSAIC_GPU_DUMP_PTX="1", MOSAIC_GPU_DUMP_PTXAS="1"):
            yield kernels
        kernels.extend(_read_dump(path) for path in sorted(Path(folder).glob("*.ptx")))


_by_hash = {}


def compile_launch(launch, inputs, architecture):
    """The one kernel of a function of a list of arrays."""
    with collecting_kernels() as kernels:
        lowered = lower(launch, inputs, architecture)
        [key] = re.findall(r'kernel_hash = "(.*?)", ', lowered.as_text())
        if key not in _by_hash:
            lowered.compile()
    if key not in _by_hash:
        [_by_hash[key]] = kernels
    return _by_hash[key]


def _read_dump(path):
    # Only the host's side of the launch has the grid and the order of the parameters. It is last in Mosaic's log.
    log = path.with_suffix(".mlir-passes.log").read_text()
    end = log.index("\n", log.rindex("gpu.launch_func"))
    host = log[log.rindex("func.func", 0, end) : end]
    launch = host.splitlines()[-1]

    def constant_after(words):
        name = re.search(rf"{words}(%\w+)", launch)[1]
        return int(re.search(rf"{name} = llvm.mlir.constant\((\d+)", host)[1])

    def buffer_number(name):
        pointer = re.search(rf"{name} = llvm.load (%\w+)", host)[1]
        element = re.search(rf"{pointer} = llvm.getelementptr %\w+\[(\d+)\]", host)
        return int(element[1]) if element else 0

    assembler = path.with_suffix(".ptxas").read_text()
    return Kernel(
        ptx=path.read_text(),
        blocks=constant_after(r"blocks in \("),
        threads=constant_after(r"threads in \("),
        shared_bytes=constant_after("dynamic_shared_memory_size "),
        parameters=[buffer_number(name) for name in re.findall(r"(%\w+) : !llvm.ptr", launch.partition("args(")[2])],
        registers=int(re.search(r"Used (\d+) registers", assembler)[1]),
        spilled_bytes=int(re.search(r"(\d+) bytes spill stores", assembler)[1]),
    )
