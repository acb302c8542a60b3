"""A Python function as a step of a JAX program on the CPU, through XLA's foreign function interface.

`jax.pure_callback` would be shorter, but XLA's partitioner allows none. The structures begin as those
of jaxlib's `include/xla/ffi/api/c_api.h` do.
"""

import ctypes
import functools
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_void_p

import jax
import numpy as np

METADATA_EXTENSION = 1
INTERNAL_ERROR = 13
TARGET = "jaxreturns_emulator"


def structure(**fields):
    return type("Structure", (ctypes.Structure,), {"_fields_": [("struct_size", c_size_t), *fields.items()]})


Version = structure(extension=c_void_p, major=c_int, minor=c_int)
Extension = structure(type=c_int, next=c_void_p, metadata=POINTER(structure(version=Version)))
ErrorArguments = structure(extension=c_void_p, message=c_char_p, code=c_int)
CreateError = ctypes.CFUNCTYPE(c_void_p, POINTER(ErrorArguments))
Api = structure(extension=c_void_p, version=Version, internal=c_void_p, create_error=CreateError)
Buffer = structure(extension=c_void_p, dtype=c_int, data=c_void_p)
Buffers = structure(extension=c_void_p, size=c_int64, types=c_void_p, items=POINTER(POINTER(Buffer)))
Frame = structure(
    extension=POINTER(Extension), api=POINTER(Api), context=c_void_p, stage=c_int, inputs=Buffers, outputs=Buffers
)

_calls = []


def call(function, inputs, output_types):
    """The arrays that `function(inputs, outputs)` fills, when the program runs."""
    _register()
    _calls.append((function, [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs], output_types))
    return jax.ffi.ffi_call(TARGET, list(output_types))(np.int32(len(_calls) - 1), *inputs)


@functools.cache
def _register():
    jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(_handle), platform="cpu")


@ctypes.CFUNCTYPE(c_void_p, POINTER(Frame))
def _handle(pointer):
    frame = pointer.contents
    api = frame.api.contents
    if frame.extension and frame.extension.contents.type == METADATA_EXTENSION:
        frame.extension.contents.metadata.contents.version = api.version
        return None
    try:
        number = ctypes.c_int32.from_address(frame.inputs.items[0].contents.data).value
        function, input_types, output_types = _calls[number]
        inputs = [_array(frame.inputs.items[i], like) for i, like in enumerate(input_types, 1)]
        function(inputs, [_array(frame.outputs.items[i], like) for i, like in enumerate(output_types)])
    except Exception as error:
        message = f"{type(error).__name__}: {error}".encode()
        return api.create_error(ErrorArguments(ctypes.sizeof(ErrorArguments), None, message, INTERNAL_ERROR))
    return None


def _array(buffer, like):
    memory = (ctypes.c_char * (like.size * like.dtype.itemsize)).from_address(buffer.contents.data)
    return np.frombuffer(memory, like.dtype)
