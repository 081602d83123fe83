"""Has MindSpore's checkpoints and state dicts hold whole tensors. See _patches.py."""

import inspect
import os
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import mindspore as ms
from mindspore import nn
from mindspore.train.callback._checkpoint import CheckpointManager

from gradbus._errors import GradbusError, UnsupportedError
from gradbus.mindspore._chunks import layout_of, own_rows, set_layout, whole_copy
from gradbus.mindspore._job import exchange, job, on_every_rank
from gradbus.mindspore._on_demand import original_of
from gradbus.mindspore._optimizers import state_without_layout
from gradbus.mindspore._shards import shard_of

Stock = Callable[..., Any]


def full_state_dict(cell: Any) -> dict[str, Any]:
    """Returns copies of the whole parameters, by their paths. Every rank must call it."""
    with on_every_rank("full_state_dict"):
        return {
            path: ms.Parameter(whole_copy(parameter), path)
            for path, parameter in cell.parameters_and_names()
        }


def save_checkpoint(stock: Stock, *arguments: Any, **options: Any) -> None:
    """Gathers the chunks. Of the ranks that name the same file, the first writes it."""
    call = inspect.signature(stock).bind(*arguments, **options)
    source, chosen = call.arguments["save_obj"], call.arguments.get("choice_func")
    entries = {name: value for name, value in _entries(source) if not chosen or chosen(name)}
    appended = dict(call.arguments.get("append_dict") or {})
    if not any(map(layout_of, (*entries.values(), *appended.values()))):
        stock(*arguments, **options)
        return
    with on_every_rank("save_checkpoint"):
        writer = _first_rank_with(os.path.realpath(call.arguments["ckpt_file_name"]))
        writes = writer == job().parameters.rank
        for table in (entries, appended):
            _make_whole(table, keep=writes)
    listed = [{"name": name, "data": value} for name, value in entries.items()]
    call.arguments["save_obj"] = entries if isinstance(source, dict) else listed
    call.arguments["append_dict"] = appended or None
    try:
        if writes:
            stock(*call.args, **call.kwargs)
    except Exception as error:
        exchange(str(error))
        raise
    # No rank returns before the file is there, so any may load it next.
    if (failure := exchange(None)[writer]) is not None:
        raise GradbusError(f"rank {writer} could not save the checkpoint: {failure}", (writer,))


def save_to_state_dict(
    stock: Stock, cell: Any, destination: Any, prefix: str, keep_vars: bool
) -> None:
    stock(cell, destination, prefix, keep_vars)
    entries = {prefix + name: each for name, each in cell._params.items() if each is not None}
    if any(map(layout_of, entries.values())):
        with on_every_rank("state_dict"):
            _make_whole(entries, keep=True)
        destination.update(entries)


def load_from_state_dict(
    stock: Stock, cell: Any, state_dict: Any, prefix: str, *arguments: Any
) -> None:
    for name, parameter in cell._params.items():
        if parameter is not None and prefix + name in state_dict:  # It is MindSpore's own copy.
            state_dict[prefix + name] = own_rows(parameter, state_dict[prefix + name])
            _forget_whole(parameter)
    stock(cell, state_dict, prefix, *arguments)


def update_parameter(stock: Stock, parameter: Any, new: Any, strict: bool) -> None:
    stock(parameter, own_rows(parameter, new), strict)


def set_data(stock: Stock, parameter: Any, data: Any, *arguments: Any, **options: Any) -> Any:
    """Takes a whole tensor as well as a chunk. MindSpore itself would take any shape."""
    if (original := original_of(parameter)) is not None:
        original.set_data(data)
    if isinstance(data, ms.Tensor) and data.shape != parameter.shape:
        data = own_rows(parameter, data)
    _forget_whole(parameter)
    return stock(parameter, data, *arguments, **options)


def copy_parameter(stock: Stock, parameter: Any, *arguments: Any, **options: Any) -> Any:
    copy = stock(parameter, *arguments, **options)
    set_layout(copy, layout_of(parameter))
    return copy


class _NoCheckpointFiles(CheckpointManager):  # type: ignore[misc]
    """Leaves the removal of old files to the rank that writes them."""

    def update_ckpoint_filelist(self, directory: str, prefix: str) -> None:
        pass


def is_checkpoint_due(stock: Stock, callback: Any, progress: Any, force_to_save: bool) -> bool:
    """Has the ranks' `ModelCheckpoint`s save in the same steps, by rank 0's clock."""
    due, config = bool(stock(callback, progress, force_to_save)), callback._config
    if not due and config.save_checkpoint_steps:
        return False
    network = progress.train_network if config.saved_network is None else config.saved_network
    if not any(map(layout_of, network.get_parameters())):
        return due
    with on_every_rank("ModelCheckpoint"):
        if not exchange(due)[0]:
            return False
        writer = _first_rank_with([os.path.realpath(callback._directory), callback._prefix])
    if writer != job().parameters.rank:
        callback._manager = _NoCheckpointFiles(config.format)
    return True


def export(stock: Stock, network: Any, *arguments: Any, **options: Any) -> Any:
    if isinstance(network, nn.Cell) and any(map(layout_of, network.get_parameters())):
        raise UnsupportedError(
            "a network cannot be exported once hsdp() has sharded it; load its checkpoint into a "
            "network without hsdp(), and export that"
        )
    return stock(network, *arguments, **options)


def _entries(source: Any) -> Iterator[tuple[Any, Any]]:
    """Yields what `save_checkpoint` would save. That itself refuses a malformed source."""
    if isinstance(source, Mapping):
        yield from source.items()
    elif isinstance(source, (nn.Cell, list)):
        for item in source if isinstance(source, list) else source.get_parameters():
            if isinstance(item, Mapping):
                yield item.get("name"), item.get("data")
            else:
                yield getattr(item, "name", None), item


def _first_rank_with(value: object) -> int:
    return exchange(value).index(value)


def _make_whole(entries: dict[str, Any], *, keep: bool) -> None:
    unknown = state_without_layout()
    digests = exchange(
        {
            name: zlib.crc32(value.asnumpy().tobytes())
            for name, value in entries.items()
            if id(value) in unknown
        }
    )
    for name, digest in digests[0].items():
        if any(other.get(name) != digest for other in digests):
            raise UnsupportedError(
                f"the optimizer's state {name!r} differs between ranks, but hsdp() does not know "
                "it as a chunk; make it with the parameter's clone()"
            )
    for name, value in entries.items():
        if layout_of(value):
            whole = whole_copy(value)
            entries[name] = whole if keep else None


def _forget_whole(parameter: object) -> None:
    """Drops the copies that `prefetch` or `unshard` have gathered of a parameter that changes."""
    if shard := shard_of(parameter):
        for unit in shard.gatherers:
            unit.shard()
