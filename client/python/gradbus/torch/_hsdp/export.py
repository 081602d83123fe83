"""Writes a sharded model into safetensors files on rank 0, one whole tensor at a time."""

import contextlib
import ctypes
import json
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import torch.distributed as dist
from torch import Tensor, nn

from gradbus._errors import GradbusError, InvalidArgumentError, UnsupportedError
from gradbus._hsdp.unit import unit_of
from gradbus.torch._hsdp.state import gather_to_cpu, sharded_state

_ARRIVAL_SECONDS = 60
_TYPE_NAMES = {
    f"torch.{name}": short
    for name, short in {
        **{
            f"{kind}{bits}": f"{kind[0].upper()}{bits}"
            for kind in ("int", "uint")
            for bits in (8, 16, 32, 64)
        },
        **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
        "bfloat16": "BF16",
        "bool": "BOOL",
        "complex64": "C64",
        "float8_e4m3fn": "F8_E4M3",
        "float8_e5m2": "F8_E5M2",
    }.items()
}


def save_safetensors(module: nn.Module, path: str | os.PathLike[str]) -> None:
    """Has rank 0 write the unsharded model's state into a file. Every rank must call it.

    No rank holds more than one whole tensor. Tied parameters are saved once, by their first name.
    """
    await_all_ranks(module, "save_safetensors")
    with rank_0_writes() as attempt:
        write_file(Path(path), distinct_tensors(module), attempt)


def await_all_ranks(module: nn.Module, function: str) -> None:
    """Raises soon if rank 0 alone has called `function`, as scripts for DDP do."""
    unit = next(filter(None, map(unit_of, module.modules())), None)
    if unit is None:
        raise InvalidArgumentError(f"{function}() needs a module that hsdp() was applied to")
    group = unit.schedule.job.parameters
    advice = f"under hsdp(), every rank must call {function}(), and rank 0 alone then writes"
    try:
        group.barrier().wait(_ARRIVAL_SECONDS if group.rank == 0 else None)
    except TimeoutError as error:
        if not isinstance(error, GradbusError):
            group.abort(advice)
        raise InvalidArgumentError(f"the other ranks have not come: {advice}") from error
    except GradbusError as error:
        error.args = (f"{error}; {advice}", *error.args[1:])
        raise


@contextlib.contextmanager
def rank_0_writes() -> Iterator[Callable[..., Any]]:
    """Yields `attempt(function, *args)`, which calls on rank 0 until one call has failed.

    Rank 0 thus keeps gathering with the others. At the end all ranks wait for it, and raise what it
    met.
    """
    failures: list[Exception | None] = [None]

    def attempt(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs) if dist.get_rank() == 0 and not failures[0] else None
        except Exception as error:
            failures[0] = error
            return None

    yield attempt
    dist.broadcast_object_list(failures, 0)
    if failures[0]:
        raise failures[0]


def distinct_tensors(module: nn.Module) -> dict[str, Tensor]:
    first: dict[int, tuple[str, Tensor]] = {}
    for name, value in sharded_state(module).items():
        if not isinstance(value, Tensor) or value.is_meta or str(value.dtype) not in _TYPE_NAMES:
            raise UnsupportedError(
                f"hsdp(): a safetensors file cannot hold {name!r}, which is no tensor with values "
                "of a type that the format has; use torch.distributed.checkpoint"
            )
        first.setdefault(id(value), (name, value))
    return dict(first.values())


def write_file(path: Path, tensors: Mapping[str, Tensor], attempt: Callable[..., Any]) -> None:
    """Writes the format by hand, because its library needs all the tensors in memory at once."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    # The widest types go first, so that every tensor is aligned.
    ordered, end = sorted(tensors.items(), key=lambda item: -item[1].itemsize), 0
    for name, tensor in ordered:
        begin, end = end, end + tensor.numel() * tensor.itemsize
        dtype = _TYPE_NAMES[str(tensor.dtype)]
        header[name] = {"dtype": dtype, "shape": list(tensor.shape), "data_offsets": [begin, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)

    draft = path.with_name(f".{path.name}.partial")
    file = attempt(draft.open, "wb")
    try:
        attempt(lambda: file.write(len(text).to_bytes(8, "little") + text))
        for _, tensor in ordered:
            whole = gather_to_cpu(tensor, keep=dist.get_rank() == 0)
            if file and whole is not None:
                attempt(file.write, (ctypes.c_char * whole.nbytes).from_address(whole.data_ptr()))
            del whole
        attempt(_publish, file, draft, path)
    finally:
        if file:
            draft.unlink(missing_ok=True)
            with contextlib.suppress(OSError):  # `attempt` has met the same failure.
                file.close()


def _publish(file: BinaryIO, draft: Path, path: Path) -> None:
    file.flush()
    os.fsync(file.fileno())
    draft.replace(path)
