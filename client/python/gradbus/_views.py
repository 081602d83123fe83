"""Describes the arrays that the compiled module does not: strided buffers, and DLPack's."""

import math
from abc import abstractmethod
from typing import Any

from gradbus import _C
from gradbus._C import View
from gradbus._dtypes import DTYPES, ITEM_SIZES, DType, dtype_of
from gradbus._errors import InvalidArgumentError, UnsupportedError
from gradbus._overlap import Footprint

_DL_HOST_DEVICES = (1, 3)  # Plain and pinned memory.
_DL_GPU_DEVICES = (2, 13)  # CUDA's plain and managed memory.
_DL_DEFAULT_STREAM = 1
_DL_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}
# NumPy exports these types of ml_dtypes by neither protocol.
_ML_DTYPES = ("bfloat16", "float8_e4m3fn", "float8_e5m2")


class PackableView(View):  # No ABC, whose isinstance() is slow.
    """A view that may not be contiguous. On a GPU it is copied on the stream of its operation."""

    __slots__ = ()
    # Whether it may share memory with other outputs of its operation. The last of them then wins.
    may_alias = False

    @abstractmethod
    def footprint(self) -> Footprint:
        """Returns the bytes that it covers. It must have elements."""

    @abstractmethod
    def packed(self) -> View:
        """Returns a contiguous copy."""

    @abstractmethod
    def unpack(self, packed: View) -> None:
        """Copies back what `packed()` returned."""


def footprint_of(view: View) -> Footprint:
    if isinstance(view, PackableView) and not view.contiguous:
        return view.footprint()
    return Footprint.of(view.address, view.count * ITEM_SIZES[view.dtype])


def _row_major(shape: tuple[int, ...], size: int) -> tuple[int, ...]:
    return tuple(size * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class _StridedView(PackableView):
    __slots__ = ("_layout",)

    def __init__(
        self,
        owner: object,
        address: int,
        dtype: int,
        shape: tuple[int, ...],
        strides: tuple[int, ...] | None = None,
        *,
        readonly: bool = False,
        on_gpu: bool = False,
    ) -> None:
        count, dense = math.prod(shape), _row_major(shape, ITEM_SIZES[dtype])
        strides = strides or dense
        contiguous = count == 0 or all(
            n == 1 or have == want for n, have, want in zip(shape, strides, dense, strict=True)
        )
        rows = shape[0] if shape else 1
        super().__init__(owner, address, dtype, count, rows, on_gpu, readonly, contiguous)
        self._layout = address, ITEM_SIZES[dtype], shape, strides

    def footprint(self) -> Footprint:
        return Footprint.of(*self._layout)

    def packed(self) -> View:
        memory = memoryview(bytearray(self.count * ITEM_SIZES[self.dtype]))
        address = _C.describe_buffer(memory)[0]
        _C.copy_strided(*self._layout, address, True)
        return View(memory, address, self.dtype, self.count, self.rows, False, False, True)

    def unpack(self, packed: View) -> None:
        _C.copy_strided(*self._layout, packed.address, False)


def _from_buffer(memory: memoryview, dtype: int = 0) -> View:
    address, own_dtype = _C.describe_buffer(memory)
    if not own_dtype:
        raise InvalidArgumentError(
            f"cannot use elements of format {memory.format!r}; convert them to integers or "
            "floating-point numbers in this machine's byte order"
        )
    shape, strides = memory.shape or (), memory.strides
    # The memoryview holds the export, which also stops the array from being resized.
    return _StridedView(
        memory, address, dtype or own_dtype, shape, strides, readonly=memory.readonly
    )


def lacks_memory(tensor: Any) -> bool:
    """Whether a tensor of PyTorch's has elements but no memory for them, as a wrapper does."""
    try:
        address: int = tensor.data_ptr()
    except RuntimeError:
        return True
    return bool(tensor.numel()) and address == tensor.storage_offset() * tensor.itemsize


def no_memory_error(tensor: object) -> UnsupportedError:
    fix = "a plain tensor"
    if hasattr(tensor, "to_local"):
        fix = (
            "its to_local() or full_tensor(). For a parameter or gradient under hsdp() or FSDP2, "
            "leave the collective out, since each rank holds other rows"
        )
    return UnsupportedError(f"this {type(tensor).__name__} has no memory of its own; pass {fix}")


def _from_dlpack(array: Any, stream: int) -> View:
    # PyTorch would export a wrapper with its offset for an address.
    if hasattr(array, "__torch_dispatch__"):
        array = array.trigger_wait() if hasattr(array, "trigger_wait") else array
        if lacks_memory(array):
            raise no_memory_error(array)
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
    address, dtype, (kind, bits, lanes), shape, steps, readonly = _C.describe_capsule(capsule)
    if not dtype:
        dtype = dtype_of(f"{_DL_KINDS.get(kind, 'other')}{bits}{f'x{lanes}' * (lanes != 1)}").code
    strides = tuple(step * ITEM_SIZES[dtype] for step in steps)
    view = _StridedView(capsule, address, dtype, shape, strides, readonly=readonly, on_gpu=on_gpu)
    if on_gpu and not view.contiguous:
        raise UnsupportedError("the array is on a GPU and not contiguous; pass a contiguous copy")
    return view


def view_of_bytes(memory: memoryview, dtype: DType, shape: tuple[int, ...]) -> View:
    return _StridedView(memory, _C.describe_buffer(memory)[0], dtype.code, shape)


def view_of(array: Any, stream: int = 0) -> View:
    """Describes any array. The compiled module calls this for those that it cannot describe."""
    if isinstance(array, View):
        return array
    if type(array).__module__ == "numpy" and array.dtype.name in _ML_DTYPES:
        dtype = DTYPES[array.dtype.name]
        return _from_buffer(memoryview(array.view(f"u{dtype.size}")), dtype.code)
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
