"""The instructions whose result depends only on their operands. Each takes and gives an array over threads."""

import functools
import operator

import numpy as np

U32 = np.dtype(np.uint32)


def widened(x):
    return x.astype(f"{x.dtype.kind}{2 * x.dtype.itemsize}")


def multiply_wide(a, b):
    return widened(a) * widened(b)


def multiply_high(a, b):
    return (multiply_wide(a, b) >> 8 * a.dtype.itemsize).astype(a.dtype)


def fused_multiply_add(a, b, c):
    """A product of two float32 is exact in float64."""
    return (a.astype(np.float64) * b + c).astype(a.dtype)


def fused_multiply_add_down(a, b, c):
    exact = a.astype(np.float64) * b + c
    nearest = exact.astype(a.dtype)
    return np.where(nearest > exact, np.nextafter(nearest, a.dtype.type(-np.inf)), nearest)


def flushed(x):
    return np.where(np.abs(x) < np.finfo(x.dtype).tiny, 0 * x, x)


def shift_left(x, count):
    return (x.astype(np.uint64) << count).astype(x.dtype)


def shift_right(x, count):
    return (x.astype(f"{x.dtype.kind}8") >> count).astype(x.dtype)


def extract_bits(x, start, length):
    """The field is moved to the top and back, which extends its sign if `x` has one."""
    width = 8 * x.dtype.itemsize
    return shift_right(shift_left(x, width - start - length), width - length)


def insert_bits(field, x, start, length):
    mask = shift_left(~shift_left(~np.zeros_like(x), length), start)
    return (x & ~mask) | (shift_left(field, start) & mask)


def permute_bytes(a, b, selector):
    """Each hexadecimal digit of `selector` picks one of the eight bytes, or with its top bit that byte's sign."""
    pool = (widened(b) << 32) | a
    result = np.uint64(0)
    for place in range(4):
        digit = (selector >> 4 * place) & 15
        byte = (pool >> 8 * (digit & 7)) & 255
        result = result | np.where(digit & 8, 255 * (byte >> 7), byte) << 8 * place
    return result.astype(U32)


def unordered(a, b):
    return (a != a) | (b != b)


def compare(relation, if_nan, combine, a, b, other=None):
    holds = np.where(unordered(a, b), if_nan, relation(a, b))
    return holds if combine is None else combine(holds, other)


def comparisons():
    """`setp.lt` is false on a NaN and `setp.ltu` true. `setp.lt.and` takes a further predicate."""
    relations = {"num": (lambda a, b: True, False), "nan": (lambda a, b: False, True)}
    for name in ("eq", "ne", "lt", "le", "gt", "ge"):
        relations[name] = (getattr(operator, name), False)
        relations[name + "u"] = (getattr(operator, name), True)
    endings = {"": None, ".and": operator.and_, ".or": operator.or_, ".xor": operator.xor}
    return {
        f"setp.{name}{ending}": functools.partial(compare, relation, if_nan, combine)
        for name, (relation, if_nan) in relations.items()
        for ending, combine in endings.items()
    }


OPERATIONS = {
    **dict.fromkeys(["add", "add.rn"], operator.add),
    **dict.fromkeys(["sub", "sub.rn"], operator.sub),
    **dict.fromkeys(["mul", "mul.rn", "mul.lo"], operator.mul),
    **dict.fromkeys(["div.rn", "div.full"], operator.truediv),
    **dict.fromkeys(["rcp.rn", "rcp.approx"], np.reciprocal),
    "mul.wide": multiply_wide,
    "mul.hi": multiply_high,
    "mad.lo": lambda a, b, c: a * b + c,
    "mad.wide": lambda a, b, c: multiply_wide(a, b) + c,
    "fma.rn": fused_multiply_add,
    "fma.rm": fused_multiply_add_down,
    "ex2.approx": np.exp2,
    "ex2.approx.ftz": lambda x: flushed(np.exp2(x)),
    "abs": np.abs,
    "neg": np.negative,
    "copysign": lambda sign, x: np.copysign(x, sign),
    "min": np.fmin,
    "max": np.fmax,
    "min.NaN": np.minimum,
    "max.NaN": np.maximum,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "shl": shift_left,
    "shr": shift_right,
    "bfe": extract_bits,
    "bfi": insert_bits,
    "prmt": permute_bytes,
    "selp": lambda a, b, condition: np.where(condition, a, b),
    "cvta.to.global": lambda address: address,
    **comparisons(),
}

CONVERSIONS = {
    "cvt": lambda x: x,
    "cvt.rn": lambda x: x,
    "cvt.rni": np.rint,
    "cvt.rzi": np.trunc,
    "cvt.sat": lambda x: np.fmin(np.fmax(x, 0), 1),
}
"""What is done to a number before its type changes."""


def operand_types(name, dtype):
    """The types of an operation's inputs, of which there may be fewer."""
    if name == "selp" or name.startswith("setp"):
        return [dtype, dtype, np.dtype(bool)]
    if name in ("shl", "shr", "bfe"):
        return [dtype, U32, U32]
    if name == "bfi":
        return [dtype, dtype, U32, U32]
    if name == "mad.wide":
        return [dtype, dtype, np.dtype(f"{dtype.kind}{2 * dtype.itemsize}")]
    return [dtype] * 3
