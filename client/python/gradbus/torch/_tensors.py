"""Describes PyTorch tensors and their streams to gradbus, and allocates tensors in its memory."""

import contextlib
import math
from collections.abc import Sequence

import torch

from gradbus._client import connect, shape_of
from gradbus._dtypes import DTYPES
from gradbus._errors import UnsupportedError
from gradbus._native import lib
from gradbus._overlap import Footprint
from gradbus._views import View

_NATIVE_TYPES = {getattr(torch, name): dtype for name, dtype in DTYPES.items()}


def empty(shape: int | Sequence[int], dtype: torch.dtype | None = None) -> torch.Tensor:
    """Returns a CPU tensor that the daemon reaches with no copy. It cannot be resized."""
    sizes = shape_of(shape)
    dtype = dtype or torch.get_default_dtype()
    if 0 in sizes:
        return torch.empty(sizes, dtype=dtype, device="cpu")
    memory = connect().allocate(math.prod(sizes) * dtype.itemsize)
    # Unlike view(), this gives a tensor that autograd does not take for a view of another.
    return torch.frombuffer(memory, dtype=dtype).resize_(sizes)


def pooled_empty(sizes: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Like `empty`, for a buffer with elements that is allocated and freed in every step."""
    memory = connect()._allocate(math.prod(sizes) * dtype.itemsize, lib.gradbus_alloc_pooled)
    return torch.frombuffer(memory, dtype=dtype).resize_(sizes)


def current_stream(device: torch.device) -> int:
    # torch.cuda.current_stream() builds an object, which takes as long as submitting does.
    return torch._C._cuda_getCurrentRawStream(device.index)


def stream_of(device: torch.device) -> int | None:
    return current_stream(device) if device.type == "cuda" else None


def has_arithmetic(dtype: torch.dtype) -> bool:
    """Whether the daemon knows the type. The others it can only copy, as bytes."""
    return dtype in _NATIVE_TYPES or dtype.to_real() in _NATIVE_TYPES


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether its memory holds its elements as they are, one after another."""
    return tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


class TensorView(View):
    """A tensor's memory. It bypasses DLPack, which is slower and refuses `requires_grad`."""

    __slots__ = ("_storage", "_stream", "_tensor")
    _stream: torch.cuda.Stream | None  # The stream that made it, if it is a packed copy.

    def __init__(self, tensor: torch.Tensor, *, rows: bool = False) -> None:
        if hasattr(tensor, "trigger_wait"):  # The result of a functional collective.
            tensor = tensor.trigger_wait()
        self.on_gpu = tensor.is_cuda
        if not (self.on_gpu or tensor.is_cpu) or tensor.layout is not torch.strided:
            raise UnsupportedError(
                f"got a {tensor.layout} tensor on {tensor.device}, but the gradbus backend takes "
                "dense CPU and CUDA tensors only; convert it, or use another backend for it"
            )
        self.address = tensor.data_ptr()
        if tensor.numel() and self.address == tensor.storage_offset() * tensor.itemsize:
            raise UnsupportedError(
                f"a {type(tensor).__name__} has no memory of its own; pass a plain tensor, such as "
                "a DTensor's to_local() or full_tensor()"
            )
        self.contiguous = is_plain(tensor)
        # The caller may rebind `tensor.data` while the operation runs.
        self._storage = tensor.untyped_storage()
        self._tensor = tensor if self.contiguous else tensor.detach()
        # The elements of an expanded tensor share their memory.
        self.readonly = not self.contiguous and any(
            size > 1 and stride == 0
            for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
        )
        self.dtype = _NATIVE_TYPES.get(tensor.dtype) or _NATIVE_TYPES.get(
            tensor.dtype.to_real(), DTYPES["uint8"]
        )
        self.count = tensor.nbytes // self.dtype.size
        # Without rows, chunks are equal runs of elements, as c10d has them.
        self.shape = tuple(tensor.shape) if rows else (self.count,)

    def split(self, rows: Sequence[int]) -> list["TensorView"]:
        """Splits the view into runs of these numbers of rows, which add up to all of them."""
        if not self.contiguous:
            return list(map(TensorView, torch.atleast_1d(self._tensor).split_with_sizes(rows)))
        # Making tensors of the parts would take several times as long.
        parts, address, row = [], self.address, self.count // (sum(rows) or 1)
        for count in rows:
            part = object.__new__(TensorView)
            part.address, part.count, part.shape = address, count * row, (count * row,)
            part.contiguous, part.dtype, part.on_gpu = True, self.dtype, self.on_gpu
            part.readonly, part._storage, part._tensor = False, self._storage, self._tensor
            address += part.count * self.dtype.size
            parts.append(part)
        return parts

    def footprint(self) -> Footprint:
        if self.contiguous:
            return Footprint.of(self.address, self.count * self.dtype.size)
        size = self._tensor.itemsize
        strides = [stride * size for stride in self._tensor.stride()]
        return Footprint.of(self.address, size, self._tensor.shape, strides)

    def packed(self) -> View:
        copy = torch.empty_like(self._tensor, memory_format=torch.contiguous_format)
        packed = TensorView(copy.copy_(self._tensor))
        packed._stream = torch.cuda.current_stream(copy.device) if self.on_gpu else None
        return packed

    def unpack(self, packed: View) -> None:
        assert isinstance(packed, TensorView)
        # Whichever thread finishes the operation does this, in whatever mode and stream it is.
        stream = torch.cuda.stream(packed._stream) if packed._stream else contextlib.nullcontext()
        with torch.inference_mode(self._tensor.is_inference()), stream:
            self._tensor.data.copy_(packed._tensor)
