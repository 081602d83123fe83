"""Calls an FFI handler as XLA's GPU runtime does, which needs a real GPU. See xla/ffi/api/c_api.h.

Every field of its structs fits a 64-bit word, or shares one only with a field that is never read.
"""

import ctypes
import threading
from ctypes import CFUNCTYPE, POINTER, addressof, c_uint64, c_void_p

import numpy as np

_TYPES = {"int32": 4, "int64": 5, "float32": 11, "float64": 12, "token": 17}
_BUFFER, _SCALAR, _EXECUTE = 1, 3, 3
# The places of the functions in XLA_FFI_Api, after its six words of header.
_FUNCTIONS = {
    "create_error": 0,
    "get_stream": 4,
    "create_future": 13,
    "set_available": 14,
    "set_error": 15,
    "get_run": 16,
    "get_ordinal": 17,
}
_Function = CFUNCTYPE(c_void_p, POINTER(c_uint64))
_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_void_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Call:
    """Begins one call, on float32 `GpuArray`s. `attributes` are NumPy scalars."""

    def __init__(self, capsule, inputs, outputs, attributes, *, stream, ordinal=0):
        self._stream, self._ordinal = stream, ordinal
        self._kept, self._error, self._done = [], None, threading.Event()
        functions = [0] * (max(_FUNCTIONS.values()) + 1)
        for name, place in _FUNCTIONS.items():
            self._kept.append(_Function(getattr(self, f"_{name}")))
            functions[place] = ctypes.cast(self._kept[-1], c_void_p).value
        api = self._words(8 * (6 + len(functions)), 0, 24, 0, 0, 0, *functions)
        names = sorted(attributes)
        frame = self._words(
            8 * 21,  # The size leaves out the last field.
            0,
            api,
            0,
            _EXECUTE,
            *self._buffers(inputs),
            *self._buffers(outputs),
            *(48, 0, len(names), self._address(np.full(len(names), _SCALAR, np.int32))),
            self._words(*map(self._name, names)),
            self._words(*(self._scalar(attributes[name]) for name in names)),
            0,
        )
        if CFUNCTYPE(c_void_p, c_void_p)(_capsule_pointer(capsule, None))(frame):
            self._done.set()

    def wait(self):
        """Returns the message of the call's error, or None."""
        assert self._done.wait(60)
        return self._error

    def _address(self, array):
        self._kept.append(array)
        return array.ctypes.data

    def _words(self, *values):
        self._kept.append((c_uint64 * max(len(values), 1))(*values))
        return addressof(self._kept[-1])

    def _name(self, name):
        return self._words(self._address(np.array(name.encode())), len(name))

    def _scalar(self, value):
        return self._words(_TYPES[value.dtype.name], self._address(np.array(value)))

    def _buffers(self, arrays):
        buffers = [self._words(48, 0, _TYPES["token"], 0, 0, 0) for _ in range(2)]
        for array in arrays:
            shape = array.like.ndim, self._words(*array.like.shape)
            buffers.append(self._words(48, 0, _TYPES["float32"], array.address, *shape))
        kinds = self._address(np.full(len(buffers), _BUFFER, np.int32))
        return 40, 0, len(buffers), kinds, self._words(*buffers)

    def _create_error(self, arguments):
        self._error = ctypes.string_at(arguments[2]).decode()
        return 1

    def _get_stream(self, arguments):
        arguments[3] = self._stream

    def _create_future(self, arguments):
        arguments[2] = 1

    def _set_available(self, _):
        self._done.set()

    _set_error = _set_available

    def _get_run(self, arguments):
        arguments[3] = 7

    def _get_ordinal(self, arguments):
        arguments[3] = self._ordinal
