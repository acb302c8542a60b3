"""PTX text as a list of instructions."""

import functools
import re
from typing import NamedTuple

import ml_dtypes
import numpy as np

from emulator import Fault

TYPES = {
    "pred": np.dtype(bool),
    "f16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "f32": np.dtype(np.float32),
    "f64": np.dtype(np.float64),
    **{f"s{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"{kind}{bits}": np.dtype(f"uint{bits}") for kind in "ub" for bits in (8, 16, 32, 64)},
}


class Instruction(NamedTuple):
    """`@%p1 mul.lo.s32 %r1, %r2, 4` has the guard `%p1`, the name `mul.lo`, one type and three operands."""

    text: str
    guard: str | None
    name: str
    types: list[np.dtype]
    operands: list[str]
    used_bytes: int | None = None
    """A bit for each byte of a load that counts, where the compiler has widened it to a whole vector."""


class Listing(NamedTuple):
    instructions: list[Instruction]
    labels: dict[str, int]


@functools.cache
def parse(ptx):
    body = ptx[ptx.index("{", ptx.index(".entry")) :]
    body = re.sub(r"//.*|^\s*\.(loc|section|file)\s.*", "", body, flags=re.MULTILINE)
    instructions, labels, used_bytes = [], {}, None
    for statement in body.split(";")[:-1]:
        for label in re.findall(r"(\$\w+):", statement):
            labels[label] = len(instructions)
        text = " ".join(re.sub(r"\$\w+:", "", statement).split()).lstrip("{} ")
        if pragma := re.fullmatch(r'\.pragma "used_bytes_mask (\w+)"', text):
            used_bytes = int(pragma[1], 0)
        elif not text.startswith((".reg", ".shared", ".pragma")):
            instructions.append(_instruction(text)._replace(used_bytes=used_bytes))
            used_bytes = None
    return Listing(instructions, labels)


def _instruction(text):
    match = re.fullmatch(r"(?:@(\S+) )?([a-z][\w.:]*) ?(.*)", text)
    if match is None:
        raise Fault(f"unknown instruction: {text}")
    guard, opcode, operands = match.groups()
    words = opcode.split(".")
    name = ".".join(word for word in words if word not in TYPES)
    types = [TYPES[word] for word in words if word in TYPES]
    return Instruction(text, guard, name, types, re.findall(r"\{.*?\}|\[.*?\]|[^,\s]+", operands))


def elements(operand):
    """The registers of a vector such as `{%r1, %r2}`, or the one register."""
    return operand.strip("{}").replace(",", " ").split()


@functools.cache
def literal(text):
    """A number's bits. Floats are written in hexadecimal, after `0f` or `0d`."""
    bits = int(text[2:], 16) if text.startswith(("0f", "0d")) else int(text.removesuffix("U"), 0)
    return np.array([bits % 2**64], np.uint64)


def reinterpret(x, dtype):
    """The low bits of `x` as a `dtype`. Registers have no type: each instruction says how it reads them."""
    if x.dtype == dtype:
        return x
    if dtype.kind == "b":
        return x != 0
    if x.dtype.kind not in "iu":
        x = x.view(f"u{x.dtype.itemsize}")
    return x.astype(f"u{dtype.itemsize}", copy=False).view(dtype)
