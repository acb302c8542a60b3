"""XLA's foreign function interface, as far as the kernel reads it. jaxlib ships the header, `xla/ffi/api/c_api.h`."""

import ctypes
from ctypes import c_int, c_int64, c_size_t, c_void_p

from llvmlite import ir

from jaxreturns._src.backends.cpu import layout, runtime
from jaxreturns._src.backends.cpu.code import WORD, WORD_BYTES, Code, Word
from jaxreturns._src.backends.cpu.compiler import Target

HANDLE = "jaxreturns_handle"
"""`(frame, loop) -> error`. A call's attributes, in order of name, are its plan and its results' sizes in bytes.
Its last result is its workspace."""

API_VERSION = (0, 3)
METADATA_EXTENSION = 1
HUGE_PAGES_FROM = 1 << 22
"""Bytes. Page faults are most of the time on large results, and XLA, unlike NumPy, does not ask for huge pages."""
_MADV_HUGEPAGE, _PAGE = 14, 1 << 16

_START = [("struct_size", c_size_t), ("extension_start", c_void_p)]


class Buffer(ctypes.Structure):
    _fields_ = [*_START, ("dtype", c_int), ("data", c_void_p)]


class Args(ctypes.Structure):
    _fields_ = [*_START, ("size", c_int64), ("types", c_void_p), ("args", c_void_p)]


class Rets(ctypes.Structure):
    _fields_ = [*_START, ("size", c_int64), ("types", c_void_p), ("rets", c_void_p)]


class Attrs(ctypes.Structure):
    _fields_ = [*_START, ("size", c_int64), ("types", c_void_p), ("names", c_void_p), ("attrs", c_void_p)]


class Array(ctypes.Structure):
    _fields_ = [("dtype", c_int), ("size", c_size_t), ("data", c_void_p)]


class CallFrame(ctypes.Structure):
    _fields_ = [
        *_START,
        *[("api", c_void_p), ("ctx", c_void_p), ("stage", c_int)],
        *[("args", Args), ("rets", Rets), ("attrs", Attrs)],
    ]


class Extension(ctypes.Structure):
    _fields_ = [("struct_size", c_size_t), ("type", c_int), ("next", c_void_p)]


class MetadataExtension(ctypes.Structure):
    _fields_ = [("extension_base", Extension), ("metadata", c_void_p)]


class ApiVersion(ctypes.Structure):
    _fields_ = [*_START, ("major_version", c_int), ("minor_version", c_int)]


class Metadata(ctypes.Structure):
    _fields_ = [("struct_size", c_size_t), ("api_version", ApiVersion), ("traits", ctypes.c_uint32)]


def write(module: ir.Module, target: Target) -> None:
    code = Code(module, HANDLE, 2)
    frame, loop = code.parameters
    _answer_for_metadata(code, frame)

    addresses, count = code.stack(layout.MOST_ARRAYS * WORD_BYTES), code.counter()
    args, rets = frame + CallFrame.args.offset, frame + CallFrame.rets.offset
    operands, results = (args + Args.size.offset)[0], (rets + Rets.size.offset)[0] - 1

    def data(buffers: Word, number: Word) -> Word:
        return (buffers[0][number] + Buffer.data.offset)[0]

    attributes = (frame + CallFrame.attrs.offset + Attrs.attrs.offset)[0]
    plan, sizes = ((attributes[number] + Array.data.offset)[0] for number in range(2))
    for buffers, many in ((args + Args.args.offset, operands), (rets + Rets.rets.offset, results)):
        with code.loop(0, many) as number:
            addresses[count.word] = data(buffers, number)
            count.word += 1
    if "linux" in target.triple:
        with code.loop(0, results) as number, code.when(sizes[number] >= HUGE_PAGES_FROM):
            first_page = (addresses[operands + number] + (_PAGE - 1)) & -_PAGE
            code.call("madvise", first_page, sizes[number] - _PAGE, _MADV_HUGEPAGE)
    code.call(runtime.LAUNCH, loop, plan, addresses, data(rets + Rets.rets.offset, results))
    code.finish()


def _answer_for_metadata(code: Code, frame: Word) -> None:
    """XLA's first call of a handler only asks which version of the interface it was written for."""
    integer, extension = ir.IntType(32), (frame + CallFrame.extension_start.offset)[0]
    with code.when(extension):
        kind = Word(code, code.builder.zext((extension + Extension.type.offset).load(integer), WORD))
        with code.when(kind.equals(METADATA_EXTENSION)):
            metadata = (extension + MetadataExtension.metadata.offset)[0]
            version = metadata + Metadata.api_version.offset
            version[0], version[1] = ctypes.sizeof(ApiVersion), 0
            (version + ApiVersion.major_version.offset).store(integer(API_VERSION[0]))
            (version + ApiVersion.minor_version.offset).store(integer(API_VERSION[1]))
            (metadata + Metadata.traits.offset).store(integer(0))
            code.finish()
