"""Describes PyTorch tensors and their streams to gradbus, and allocates tensors in its memory."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradbus import _C
from gradbus._client import connect, shape_of
from gradbus._dtypes import DTYPES, DType
from gradbus._errors import UnsupportedError
from gradbus._overlap import Footprint
from gradbus._state.arrays import is_instance
from gradbus._views import PackableView, lacks_memory, no_memory_error

NATIVE_TYPES = {getattr(torch, name): dtype for name, dtype in DTYPES.items()}


class WrapperTensorError(UnsupportedError):
    """A tensor stands for others, which only its own `__torch_dispatch__` can name."""


def empty(shape: int | Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """Returns a CPU tensor that the daemon reaches with no copy. It cannot be resized."""
    return _allocate(shape_of(shape), dtype or torch.get_default_dtype(), pooled=False)


def pooled_empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Like `empty`, for a buffer that is allocated and freed in every step."""
    return _allocate(tuple(shape), dtype, pooled=True)


def _allocate(sizes: tuple[int, ...], dtype: torch.dtype, *, pooled: bool) -> Tensor:
    if 0 in sizes:
        return torch.empty(sizes, dtype=dtype, device="cpu")
    memory = connect()._allocate(math.prod(sizes) * dtype.itemsize, pooled=pooled)
    # Unlike view(), this gives a tensor that autograd does not take for a view of another.
    return torch.frombuffer(memory, dtype=dtype).resize_(sizes)


def current_stream(device: torch.device) -> int:
    # torch.cuda.current_stream() builds an object, which takes as long as submitting does.
    return torch._C._cuda_getCurrentRawStream(device.index)


def stream_of(device: torch.device) -> int | None:
    return current_stream(device) if device.type == "cuda" else None


def has_arithmetic(dtype: torch.dtype) -> bool:
    """Whether the daemon knows the type. The others it can only copy, as bytes."""
    return dtype in NATIVE_TYPES or dtype.to_real() in NATIVE_TYPES


def _travels_as(dtype: torch.dtype) -> DType:
    return NATIVE_TYPES.get(dtype) or NATIVE_TYPES.get(dtype.to_real(), DTYPES["uint8"])


def count_of(tensor: Tensor) -> int:
    """Returns how many elements the daemon sees in a tensor."""
    return tensor.nbytes // _travels_as(tensor.dtype).size


def is_plain(tensor: Tensor) -> bool:
    """Whether its memory holds its elements as they are, one after another."""
    return tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def is_wrapper(tensor: Tensor) -> bool:
    dispatches = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return dispatches and lacks_memory(tensor)


def is_dtensor(tensor: object) -> bool:
    return is_instance(tensor, "torch.distributed.tensor", "DTensor")


def local_part(tensor: Any) -> Tensor:
    local: Tensor = tensor._local_tensor if is_dtensor(tensor) else tensor
    return local


def _with_memory(tensor: Any) -> Tensor:
    """Returns the tensor, or the one that the result of a functional collective stands for."""
    while hasattr(tensor, "trigger_wait"):
        tensor = tensor.trigger_wait()
    if not (tensor.is_cuda or tensor.is_cpu) or tensor.layout is not torch.strided:
        raise UnsupportedError(
            f"got a {tensor.layout} tensor on {tensor.device}, but the gradbus backend takes "
            "dense CPU and CUDA tensors only; convert it, or use another backend for it"
        )
    if lacks_memory(tensor):
        error = no_memory_error(tensor)
        # A DTensor has no rule for c10d's operators, since a collective may mean either of those.
        dispatches = is_wrapper(tensor) and not hasattr(tensor, "to_local")
        raise WrapperTensorError(str(error)) if dispatches else error
    plain: Tensor = tensor
    return plain


class TensorView(PackableView):
    """Any tensor's memory. Unlike DLPack, it takes every type, and tensors that require gradients.

    Without `rows`, chunks are equal runs of elements, as c10d has them.
    """

    __slots__ = ("_stream", "_tensor")
    _stream: torch.cuda.Stream | None  # The stream that made it, if it is a packed copy.
    _always_packed = False

    def __init__(self, tensor: Tensor, rows: bool = False) -> None:
        tensor = _with_memory(tensor)
        plain, count = is_plain(tensor), count_of(tensor)
        # The elements of an expanded tensor share their memory.
        expanded = not plain and any(
            size > 1 and stride == 0
            for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
        )
        super().__init__(
            tensor.untyped_storage(),  # The caller may rebind `tensor.data` meanwhile.
            tensor.data_ptr(),
            _travels_as(tensor.dtype).code,
            count,
            (tensor.shape or (1,))[0] if rows else count,
            tensor.is_cuda,
            expanded,
            plain and not self._always_packed,
        )
        self._tensor = tensor if self.contiguous else tensor.detach()

    def footprint(self) -> Footprint:
        size = self._tensor.itemsize
        strides = [stride * size for stride in self._tensor.stride()]
        return Footprint.of(self.address, size, self._tensor.shape, strides)

    def packed(self) -> _C.View:
        copy = torch.empty_like(self._tensor, memory_format=torch.contiguous_format)
        packed = TensorView(self._fill(copy))
        packed._stream = torch.cuda.current_stream(copy.device) if self.on_gpu else None
        return packed

    def unpack(self, packed: _C.View) -> None:
        assert isinstance(packed, TensorView)
        # Whichever thread finishes the operation does this, in whatever mode and stream it is.
        stream = torch.cuda.stream(packed._stream) if packed._stream else contextlib.nullcontext()
        with torch.inference_mode(self._tensor.is_inference()), stream:
            self._tensor.data.copy_(packed._tensor)

    def _fill(self, copy: Tensor) -> Tensor:
        return copy.copy_(self._tensor)


class AliasedView(TensorView):
    """A tensor that may share memory with others of its operation, and so goes through a copy."""

    __slots__ = ()
    _always_packed = may_alias = True


class ScaledView(TensorView):
    """An input that is multiplied on its way in, and itself stays as it is."""

    __slots__ = ("_factor",)
    _always_packed = True

    def __init__(self, tensor: Tensor, factor: float | Tensor) -> None:
        super().__init__(tensor)
        self._factor = factor.detach().reshape(()) if isinstance(factor, Tensor) else factor

    def _fill(self, copy: Tensor) -> Tensor:
        if copy.itemsize == 1:  # PyTorch cannot multiply float8.
            return copy.copy_(self._tensor.float() * self._factor)
        return torch.mul(self._tensor, self._factor, out=copy)


# Takes (tensors, rows), and lists what `TensorView` would give, without running Python for plain
# tensors. None and views stay as they are.
views_of = _C.tensor_reader(Tensor, torch.nn.Parameter, TensorView)
# Lists None in place of every tensor that is not plain, or is not of one of the daemon's types.
plain_views_of = _C.tensor_reader(Tensor, torch.nn.Parameter, lambda _tensor, _rows: None)
