"""Saves and restores a network or an optimizer for `gradbus.State`."""

from typing import Any

from gradbus._state.items import ArraysItem, accumulation_error
from gradbus._state.trees import Writer
from gradbus.mindspore._job import synchronize
from gradbus.mindspore._shards import shard_of


class CellItem(ArraysItem):
    """A cell's parameters, or under `hsdp()` this rank's chunks of them."""

    def __init__(self, cell: Any) -> None:
        super().__init__(cell.get_parameters())

    def save(self, writer: Writer, name: str) -> Any:
        synchronize()
        if any(shard.pending for shard in map(shard_of, self._arrays) if shard):
            raise accumulation_error()
        return super().save(writer, name)
