"""From LLVM modules to machine code in this process."""

import functools
import os
import threading
from typing import Any, NamedTuple

from llvmlite import binding, ir


class Target(NamedTuple):
    """A processor, in LLVM's words."""

    triple: str
    cpu: str
    features: str

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def lanes(self) -> int:
        """One register of float32, which is two of float64."""
        return 16 if self.has("avx512f") else 8 if self.has("avx") else 4


@functools.cache
def this_machine() -> Target:
    return Target(binding.get_process_triple(), binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten())


def machine_code(source: str, target: Target, optimize: bool) -> bytes:
    """An object file."""
    machine, module = _machine(target, optimize), binding.parse_assembly(source)
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    if optimize:
        # The code is written as vectors already, so the first level finds all that there is to find.
        options = binding.create_pipeline_tuning_options(speed_level=1)
        options.loop_unrolling = options.loop_vectorization = options.loop_interleaving = False
        builder = binding.create_pass_builder(machine, options)
        builder.getModulePassManager().run(module, builder)
    return machine.emit_object(module)


def new_module() -> ir.Module:
    return ir.Module("jaxreturns")


def load(code: bytes) -> None:
    """Add an object file to the process, for good: threads and XLA's programs may hold its addresses."""
    engine = _engine()
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()


def address_of(name: str) -> int:
    """Of a function or a variable that has been loaded, and 0 if none has that name."""
    return _engine().get_global_value_address(name)


def provide(name: str, address: int) -> None:
    """Let code that is loaded later call this function."""
    binding.add_symbol(name, address)


def _new_machine(target: Target, optimize: bool) -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    architecture = binding.Target.from_triple(target.triple)
    return architecture.create_target_machine(target.cpu, target.features, opt=2 if optimize else 0, jit=True)


_machine = functools.cache(_new_machine)


@functools.cache
def _engine() -> Any:
    return binding.create_mcjit_compiler(binding.parse_assembly(""), _new_machine(this_machine(), optimize=False))


lock = threading.RLock()
"""Held while anything is compiled and loaded. A fork waits for it, so that no child finds LLVM half way through."""
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
