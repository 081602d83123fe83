"""Finds the memory of an array, by the buffer protocol or by DLPack."""

import ctypes
import math
import sys
from abc import abstractmethod
from ctypes import (
    POINTER,
    PYFUNCTYPE,
    Structure,
    c_char,
    c_char_p,
    c_int,
    c_int32,
    c_int64,
    c_ssize_t,
    c_uint8,
    c_uint16,
    c_uint32,
    c_uint64,
    c_void_p,
    py_object,
    pythonapi,
)
from typing import Any

from gradbus._dtypes import DType, dtype_of
from gradbus._errors import InvalidArgumentError, UnsupportedError
from gradbus._overlap import Footprint


class View:  # No ABC, whose isinstance() is slow.
    """An array's memory. The view keeps it alive. Framework adapters bring their own kind."""

    __slots__ = ("address", "contiguous", "count", "dtype", "on_gpu", "readonly", "shape")
    address: int
    contiguous: bool
    count: int
    dtype: DType
    on_gpu: bool  # If so, it is packed and unpacked on the stream of its operation.
    readonly: bool
    shape: tuple[int, ...]

    @abstractmethod
    def footprint(self) -> Footprint:
        """Returns the bytes that it covers. It must have elements."""

    @abstractmethod
    def packed(self) -> "View":
        """Returns a contiguous copy."""

    @abstractmethod
    def unpack(self, packed: "View") -> None:
        """Copies back what `packed()` returned."""


class _PyBuffer(Structure):
    _fields_ = (
        ("buf", c_void_p),
        ("obj", c_void_p),
        ("len", c_ssize_t),
        ("itemsize", c_ssize_t),
        ("readonly", c_int),
        ("ndim", c_int),
        ("format", c_char_p),
        ("shape", POINTER(c_ssize_t)),
        ("strides", POINTER(c_ssize_t)),
        ("suboffsets", c_void_p),
        ("internal", c_void_p),
    )


class _DLTensor(Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _DLManagedTensorVersioned(Structure):
    _fields_ = (
        ("version", c_uint32 * 2),
        ("manager_ctx", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", _DLTensor),
    )


# Prototypes of our own, since those on `pythonapi` are shared with every other module.
_BUFFER = POINTER(_PyBuffer)
_get_buffer = PYFUNCTYPE(c_int, py_object, _BUFFER, c_int)(("PyObject_GetBuffer", pythonapi))
_release_buffer = PYFUNCTYPE(None, _BUFFER)(("PyBuffer_Release", pythonapi))
_gather = PYFUNCTYPE(c_int, c_void_p, _BUFFER, c_ssize_t, c_char)(
    ("PyBuffer_ToContiguous", pythonapi)
)
_scatter = PYFUNCTYPE(c_int, _BUFFER, c_void_p, c_ssize_t, c_char)(
    ("PyBuffer_FromContiguous", pythonapi)
)
_capsule_name = PYFUNCTYPE(c_char_p, py_object)(("PyCapsule_GetName", pythonapi))
_capsule_pointer = PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", pythonapi))

_PYBUF_RECORDS_RO = 0x1C
_DL_HOST_DEVICES = (1, 3)  # Plain and pinned memory.
_DL_GPU_DEVICES = (2, 13)  # CUDA's plain and managed memory.
_DL_DEFAULT_STREAM = 1
_DL_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}
_DL_READ_ONLY = 1
_FORMAT_KINDS = {
    **dict.fromkeys("bhilqn", "int"),
    **dict.fromkeys("BHILQNc", "uint"),
    **dict.fromkeys("efd", "float"),
}
_NATIVE_ORDER = "@=" + ("<" if sys.byteorder == "little" else ">")


def _row_major(shape: tuple[int, ...], size: int) -> tuple[int, ...]:
    return tuple(size * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class _StridedView(View):
    __slots__ = ("_owner", "_strides")

    def __init__(
        self,
        owner: object,
        address: int,
        dtype: DType,
        shape: tuple[int, ...],
        strides: tuple[int, ...] | None = None,
        readonly: bool = False,
    ) -> None:
        dense = _row_major(shape, dtype.size)
        self._owner = owner
        self._strides = strides or dense
        self.address, self.dtype, self.shape, self.readonly = address, dtype, shape, readonly
        self.on_gpu = False
        self.count = math.prod(shape)
        self.contiguous = self.count == 0 or all(
            n == 1 or have == want
            for n, have, want in zip(shape, self._strides, dense, strict=True)
        )

    def footprint(self) -> Footprint:
        return Footprint.of(self.address, self.dtype.size, self.shape, self._strides)

    def packed(self) -> View:
        source = self._as_py_buffer()
        memory = ctypes.create_string_buffer(source.len)
        _gather(memory, source, source.len, b"C")
        return _StridedView(memory, ctypes.addressof(memory), self.dtype, self.shape)

    def unpack(self, packed: View) -> None:
        target = self._as_py_buffer()
        _scatter(target, packed.address, target.len, b"C")

    def _as_py_buffer(self) -> _PyBuffer:
        axes = c_ssize_t * len(self.shape)
        return _PyBuffer(
            buf=self.address,
            len=self.count * self.dtype.size,
            itemsize=self.dtype.size,
            ndim=len(self.shape),
            format=b"B",
            shape=axes(*self.shape),
            strides=axes(*self._strides),
        )


def _from_buffer(memory: memoryview, dtype: DType | None = None) -> View:
    if dtype is None:
        kind = _FORMAT_KINDS.get(memory.format.lstrip(_NATIVE_ORDER))
        if kind is None:
            raise InvalidArgumentError(
                f"cannot use elements of format {memory.format!r}; convert them to integers or "
                "floating-point numbers in this machine's byte order"
            )
        dtype = dtype_of(f"{kind}{8 * memory.itemsize}")
    # The memoryview holds the export, which also stops the array from being resized.
    buffer = _PyBuffer()
    _get_buffer(memory, buffer, _PYBUF_RECORDS_RO)
    address = buffer.buf or 0
    _release_buffer(buffer)
    return _StridedView(memory, address, dtype, memory.shape or (), memory.strides, memory.readonly)


def _from_dlpack(array: Any, stream: int) -> View:
    device = array.__dlpack_device__()[0]
    on_gpu = device in _DL_GPU_DEVICES
    if not on_gpu and device not in _DL_HOST_DEVICES:
        raise UnsupportedError(
            f"the array is on DLPack device {int(device)}; gradbus takes host and CUDA memory"
        )
    # The array's library then orders its own work before that stream's.
    order = {"stream": stream or _DL_DEFAULT_STREAM} if on_gpu else {}
    try:
        capsule = array.__dlpack__(max_version=(1, 0), copy=False, **order)
    except TypeError:  # The protocol's way of saying that the array predates DLPack 1.0.
        capsule = array.__dlpack__(**order)
    # The capsule stays unconsumed, so it releases the tensor when it is collected.
    name = _capsule_name(capsule)
    pointer = _capsule_pointer(capsule, name)
    if name == b"dltensor_versioned":
        managed = _DLManagedTensorVersioned.from_address(pointer)
        # Only the version is sure to be where this expects it.
        if managed.version[0] != 1:
            raise UnsupportedError(
                f"the array is exported as DLPack {managed.version[0]}.{managed.version[1]}, but "
                "gradbus reads version 1; pass an array of another library, or upgrade gradbus"
            )
        tensor, readonly = managed.tensor, bool(managed.flags & _DL_READ_ONLY)
    else:
        tensor, readonly = _DLTensor.from_address(pointer), False
    lanes = "" if tensor.lanes == 1 else f"x{tensor.lanes}"
    dtype = dtype_of(f"{_DL_KINDS.get(tensor.code, 'other')}{tensor.bits}{lanes}")
    strides = None
    if tensor.strides:
        strides = tuple(step * dtype.size for step in tensor.strides[: tensor.ndim])
    address = (tensor.data or 0) + tensor.byte_offset
    shape = tuple(tensor.shape[: tensor.ndim])
    view = _StridedView(capsule, address, dtype, shape, strides, readonly)
    view.on_gpu = on_gpu
    if on_gpu and not view.contiguous:
        raise UnsupportedError("the array is on a GPU and not contiguous; pass a contiguous copy")
    return view


def view_of_bytes(memory: memoryview, dtype: DType, shape: tuple[int, ...]) -> View:
    return _StridedView(memory, _from_buffer(memory).address, dtype, shape)


def view_of(array: Any, stream: int = 0) -> View:
    if isinstance(array, View):
        return array
    # NumPy exports the bfloat16 of ml_dtypes by neither protocol.
    if type(array).__module__ == "numpy" and array.dtype.name == "bfloat16":
        return _from_buffer(memoryview(array.view("uint16")), dtype_of("bfloat16"))
    try:
        memory = memoryview(array)
    except (TypeError, ValueError, BufferError):
        if hasattr(array, "__dlpack__"):
            return _from_dlpack(array, stream)
        raise InvalidArgumentError(
            f"a {type(array).__name__} is no array; pass one that supports DLPack or the buffer "
            "protocol"
        ) from None
    return _from_buffer(memory)
