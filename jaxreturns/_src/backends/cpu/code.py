"""Writing LLVM functions as if they were Python: 64-bit words with operators, variables, loops and branches."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

from llvmlite import ir

Value: TypeAlias = Any
"""An LLVM value. llvmlite has no type annotations."""

WORD, POINTER = ir.IntType(64), ir.PointerType()
WORD_BYTES = 8


def _arithmetic(instruction: str) -> Callable[[Word, Word | int], Word]:
    def method(self: Word, other: Word | int) -> Word:
        return Word(self.code, getattr(self.code.builder, instruction)(self.value, self.code.word(other).value))

    return method


def _comparison(sign: str) -> Callable[[Word, Word | int], Word]:
    def method(self: Word, other: Word | int) -> Word:
        builder = self.code.builder
        return Word(self.code, builder.zext(builder.icmp_signed(sign, self.value, self.code.word(other).value), WORD))

    return method


class Word:
    """An integer, an address or a truth value (1 or 0) of the code being written."""

    def __init__(self, code: Code, value: Value) -> None:
        self.code, self.value = code, value

    __add__ = __radd__ = _arithmetic("add")
    __mul__ = __rmul__ = _arithmetic("mul")
    __sub__, __floordiv__, __mod__ = _arithmetic("sub"), _arithmetic("udiv"), _arithmetic("urem")
    __and__, __or__ = _arithmetic("and_"), _arithmetic("or_")
    __lt__, __le__, __gt__, __ge__ = _comparison("<"), _comparison("<="), _comparison(">"), _comparison(">=")
    equals, differs = _comparison("=="), _comparison("!=")

    def __bool__(self) -> bool:
        raise TypeError("A word has no value until its code runs. Write `with code.when(...)`.")

    @property
    def pointer(self) -> Value:
        return self.code.builder.inttoptr(self.value, POINTER)

    @property
    def truth(self) -> Value:
        return self.code.builder.icmp_signed("!=", self.value, WORD(0))

    def load(self, kind: Value = WORD) -> Value:
        """What is at this address, which need not be aligned."""
        return self.code.builder.load(self.pointer, typ=kind, align=1)

    def store(self, value: Value) -> None:
        self.code.builder.store(value, self.pointer, align=1)

    def at(self, index: Word | int) -> Word:
        """The address of a word in the array that starts here."""
        return self + index * WORD_BYTES

    def __getitem__(self, index: Word | int) -> Word:
        return Word(self.code, self.at(index).load())

    def __setitem__(self, index: Word | int, value: Word | int) -> None:
        self.at(index).store(self.code.word(value).value)

    def read_shared(self) -> Word:
        """The word at this address, which other threads write."""
        return Word(self.code, self.code.builder.load_atomic(self.pointer, "acquire", WORD_BYTES, typ=WORD))

    def change_shared(self, instruction: str, operand: Word | int) -> Word:
        """`"add"`, `"or"` or `"xchg"` in one step. Returns the word as it was."""
        value = self.code.word(operand).value
        return Word(self.code, self.code.builder.atomic_rmw(instruction, self.pointer, value, "acq_rel"))

    def replace_shared(self, expected: Word | int, new: Word | int) -> Word:
        """Replace the word if it is as expected, and say whether it was."""
        code = self.code
        pair = code.builder.cmpxchg(self.pointer, code.word(expected).value, code.word(new).value, "acq_rel", "acquire")
        return Word(code, code.builder.zext(code.builder.extract_value(pair, 1), WORD))


class Variable:
    """Holds an LLVM value from one pass of a loop to the next. LLVM keeps it in a register."""

    def __init__(self, code: Code, kind: Value) -> None:
        self.code, self.kind = code, kind
        with code.at_start():
            self.slot = code.builder.alloca(kind)

    def get(self) -> Value:
        return self.code.builder.load(self.slot, typ=self.kind)

    def set(self, value: Value) -> None:
        self.code.builder.store(value, self.slot)

    @property
    def word(self) -> Word:
        return Word(self.code, self.get())

    @word.setter
    def word(self, value: Word | int) -> None:
        self.set(self.code.word(value).value)


class Code:
    """One function, which takes words and returns a word."""

    def __init__(self, module: ir.Module, name: str, parameters: int) -> None:
        self.module = module
        self.function = _declare(module, name, WORD, [WORD] * parameters)
        self.function.attributes.add("nounwind")
        self.parameters = [Word(self, value) for value in self.function.args]
        self._start, body = self.function.append_basic_block(), self.function.append_basic_block()
        self.builder: Any = ir.IRBuilder(self._start)
        self.builder.branch(body)
        self.builder.position_at_end(body)

    def word(self, value: Word | int) -> Word:
        return value if isinstance(value, Word) else Word(self, WORD(value))

    def counter(self, start: Word | int = 0) -> Variable:
        variable = Variable(self, WORD)
        variable.word = start
        return variable

    def stack(self, size: int) -> Word:
        """The address of so many bytes that last until the function returns."""
        with self.at_start():
            memory = self.builder.alloca(ir.ArrayType(ir.IntType(8), size))
            memory.align = 64
            return Word(self, self.builder.ptrtoint(memory, WORD))

    def address_of(self, thing: Value) -> Word:
        """Of a function or a global variable."""
        return Word(self, self.builder.ptrtoint(thing, WORD))

    def choose(self, condition: Word, then: Word | int, otherwise: Word | int) -> Word:
        return Word(self, self.builder.select(condition.truth, self.word(then).value, self.word(otherwise).value))

    def least(self, a: Word, b: Word | int) -> Word:
        return self.choose(a < b, a, b)

    def call(self, function: str | Word, *arguments: Word | int) -> Word:
        """Call a function of words, by its name or its address."""
        kinds, values = [WORD] * len(arguments), [self.word(x).value for x in arguments]
        if isinstance(function, str):
            return Word(self, self.builder.call(_declare(self.module, function, WORD, kinds), values))
        pointer = self.builder.inttoptr(function.value, ir.FunctionType(WORD, kinds).as_pointer())
        return Word(self, self.builder.call(pointer, values))

    def intrinsic(self, name: str, result: Value, *arguments: Value) -> Value:
        return self.builder.call(_declare(self.module, f"llvm.{name}", result, [x.type for x in arguments]), arguments)

    def finish(self, result: Word | int = 0) -> None:
        """Return from the function."""
        self.builder.ret(self.word(result).value)

    def at_start(self) -> contextlib.AbstractContextManager[None]:
        return self.builder.goto_block(self._start)

    def when(self, condition: Word) -> contextlib.AbstractContextManager[None]:
        return self.builder.if_then(condition.truth)

    def either(self, condition: Word, likely: bool | None = None) -> contextlib.AbstractContextManager[Any]:
        """Gives two context managers: for the code to run if `condition` holds, and if not."""
        return self.builder.if_else(condition.truth, likely)

    @contextlib.contextmanager
    def as_long_as(self, condition: Callable[[], Word]) -> Iterator[None]:
        test, body, after = (self.function.append_basic_block() for _ in range(3))
        self.builder.branch(test)
        self.builder.position_at_end(test)
        self.builder.cbranch(condition().truth, body, after)
        self.builder.position_at_end(body)
        yield
        self.builder.branch(test)
        self.builder.position_at_end(after)

    @contextlib.contextmanager
    def loop(self, start: Word | int, stop: Word | int, step: Word | int = 1) -> Iterator[Word]:
        """As `for i in range(start, stop, step)`."""
        index = self.counter(start)
        with self.as_long_as(lambda: index.word < stop):
            current = index.word
            yield current
            index.word = current + step


def _declare(module: ir.Module, name: str, result: Value, parameters: Sequence[Value]) -> Any:
    return module.globals.get(name) or ir.Function(module, ir.FunctionType(result, parameters), name)
