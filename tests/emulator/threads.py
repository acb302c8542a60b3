"""All threads of a launch at once: a register is an array with an entry for each."""

import numpy as np

from emulator import Fault, arithmetic
from emulator.memory import GlobalMemory, SharedMemory
from emulator.ptx import TYPES, elements, literal, parse, reinterpret

WARP = 32
WHOLE_WARP = 0xFFFFFFFF
MEETINGS = ("bar.sync", "shfl.sync.bfly", "shfl.sync.idx", "elect.sync")
"""Threads wait for each other at these."""


def run(kernel, inputs, outputs):
    """Fill the NumPy arrays `outputs`, or raise a `Fault`."""
    memory = GlobalMemory(inputs, outputs)
    with np.errstate(all="ignore"):
        Threads(kernel, memory).run()
    memory.check_complete()


class Threads:
    def __init__(self, kernel, memory):
        self.kernel, self.memory = kernel, memory
        self.shared = SharedMemory(kernel.blocks, kernel.threads, kernel.shared_bytes)
        self.numbers = np.arange(kernel.blocks * kernel.threads)
        self.registers = {"%tid.x": self.numbers % kernel.threads, "%ctaid.x": self.numbers // kernel.threads}
        self.active = np.ones(self.numbers.size, bool)
        self.actions = {
            **dict.fromkeys(arithmetic.OPERATIONS, self.calculate),
            **dict.fromkeys(arithmetic.CONVERSIONS, self.convert),
            **dict.fromkeys(["ld.param", "ld.param::entry"], self.load_parameter),
            "mov": self.move,
            "bar.sync": self.barrier,
            "shfl.sync.bfly": self.shuffle,
            "shfl.sync.idx": self.shuffle,
            "elect.sync": self.elect,
            "fence.mbarrier_init.release.cluster": lambda instruction: None,  # It orders mbarriers, and there are none.
        }
        for vector in ("", ".v2", ".v4", ".v8"):
            self.actions |= {f"ld.{space}{vector}": self.load for space in ("global", "global.nc", "shared")}
            self.actions |= {f"st.{space}{vector}": self.store for space in ("global", "shared")}

    def run(self):
        instructions, labels = parse(self.kernel.ptx)
        for instruction in instructions:
            if instruction.name not in self.actions and instruction.name not in ("bra", "bra.uni", "ret"):
                raise Fault(f"unknown instruction: {instruction.text}")

        # Which threads stand before which instruction. Those furthest behind go first, so that branches join again.
        standing = {0: self.active}

        def send(threads, position):
            if threads.any():
                standing[position] = standing[position] | threads if position in standing else threads

        while standing:
            position = min(standing, key=lambda at: (instructions[at].name in MEETINGS, at))
            instruction, here = instructions[position], standing.pop(position)
            self.active = here & self.read(instruction.guard, TYPES["pred"]) if instruction.guard else here
            if instruction.name in self.actions:
                self.execute(instruction)
                send(here, position + 1)
            else:
                send(here & ~self.active, position + 1)
                if instruction.name != "ret":
                    send(self.active, labels[instruction.operands[0]])

    def execute(self, instruction):
        try:
            if self.active.any():
                self.actions[instruction.name](instruction)
        except Fault as fault:
            raise Fault(f"{fault}, in `{instruction.text}`") from None

    def read(self, operand, dtype):
        if operand in self.registers:
            return reinterpret(self.registers[operand], dtype)
        if operand.startswith("!"):
            return ~self.read(operand[1:], dtype)
        if operand.startswith("%"):
            raise Fault(f"{operand} is read before it is written")
        # The one named array is all of shared memory.
        return reinterpret(literal("0" if operand.startswith("__dynamic_shmem") else operand), dtype)

    def write(self, register, values):
        if register in self.registers and not self.active.all():
            values = np.where(self.active, values, self.read(register, values.dtype))
        self.registers[register] = values

    def read_each(self, operand, dtype):
        """`read`, with an entry for each thread even where all are equal."""
        return np.broadcast_to(self.read(operand, dtype), self.numbers.shape)

    def calculate(self, instruction):
        target, *sources = instruction.operands
        types = arithmetic.operand_types(instruction.name, instruction.types[0])
        values = [self.read(source, dtype) for source, dtype in zip(sources, types[: len(sources)], strict=True)]
        self.write(target, arithmetic.OPERATIONS[instruction.name](*values))

    def convert(self, instruction):
        (target, source), (new_type, old_type) = instruction.operands, instruction.types
        self.write(target, arithmetic.CONVERSIONS[instruction.name](self.read(source, old_type)).astype(new_type))

    def move(self, instruction):
        """Either side may be a vector of narrower registers, lowest bits first."""
        targets, sources = map(elements, instruction.operands)
        [dtype] = instruction.types
        if len(targets) == len(sources) == 1:
            self.write(targets[0], self.read(sources[0], dtype))
            return
        data = self.as_bytes(sources, np.dtype(f"u{dtype.itemsize // len(sources)}"))
        self.write_bytes(targets, data, np.dtype(f"u{dtype.itemsize // len(targets)}"))

    def as_bytes(self, registers, dtype):
        """A row of bytes for each thread."""
        return np.stack([self.read_each(register, dtype) for register in registers], axis=1).view(np.uint8)

    def write_bytes(self, registers, data, dtype):
        for register, column in zip(registers, data.view(dtype).T, strict=True):
            self.write(register, column.copy())

    def load_parameter(self, instruction):
        target, name = instruction.operands
        number = int(name.strip("[]").rpartition("_")[2])
        self.write(target, np.array([self.memory.address_of(self.kernel.parameters[number])]))

    def locate(self, instruction, operand):
        """The memory that `[base+offset]` is in, and each active thread's address there."""
        base, _, offset = operand.strip("[]").partition("+")
        addresses = self.read_each(base, TYPES["s64" if base.startswith("%rd") else "s32"])
        memory = self.shared if "shared" in instruction.name else self.memory
        return memory, addresses[self.active].astype(np.int64) + int(offset or 0)

    def load(self, instruction):
        targets, [dtype] = elements(instruction.operands[0]), instruction.types
        memory, addresses = self.locate(instruction, instruction.operands[1])
        size = len(targets) * dtype.itemsize
        used = [instruction.used_bytes is None or bool(instruction.used_bytes >> byte & 1) for byte in range(size)]
        data = np.full((self.numbers.size, size), 0xFF, np.uint8)  # What is not loaded is NaN.
        data[np.ix_(self.active, used)] = memory.load(addresses, used, self.numbers[self.active])
        self.write_bytes(targets, data, dtype)

    def store(self, instruction):
        memory, addresses = self.locate(instruction, instruction.operands[0])
        data = self.as_bytes(elements(instruction.operands[1]), instruction.types[0])
        memory.store(addresses, [True] * data.shape[1], self.numbers[self.active], data[self.active])

    def whole_groups(self, size):
        """Which groups of `size` threads are here. None may be here in part."""
        groups = self.active.reshape(-1, size)
        if (groups.any(axis=1) != groups.all(axis=1)).any():
            raise Fault(f"only some of {size} threads arrive")
        return groups[:, 0]

    def require(self, operand, value):
        if (self.read(operand, TYPES["u32"]) != value).any():
            raise Fault(f"unknown instruction: {operand} is only known as {value}")

    def barrier(self, instruction):
        for count in instruction.operands[1:]:
            self.require(count, self.kernel.threads)
        self.shared.pass_barrier(self.whole_groups(self.kernel.threads))

    def shuffle(self, instruction):
        target, source, lane, last_lane, members = instruction.operands
        self.require(last_lane, WARP - 1)
        self.require(members, WHOLE_WARP)
        self.whole_groups(WARP)
        own_lane, lane = self.numbers % WARP, self.read(lane, TYPES["u32"]) % WARP
        other_lane = own_lane ^ lane if instruction.name.endswith("bfly") else lane
        self.write(target, self.read_each(source, TYPES["b32"])[self.numbers - own_lane + other_lane])

    def elect(self, instruction):
        targets, members = instruction.operands
        self.require(members, WHOLE_WARP)
        self.whole_groups(WARP)
        leader, is_leader = targets.split("|")
        self.write(leader, literal("0"))
        self.write(is_leader, self.numbers % WARP == 0)
