"""Gathers a unit's parameters when one of its submodules is called outside its forward pass."""

import copy
import functools
from collections import OrderedDict
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from gradbus.torch._hsdp.eager import eager
from gradbus.torch._hsdp.shards import shard_of


class SubmoduleCalls:
    """Hooks the submodules only while the unit is not running, so that a step pays nothing."""

    def __init__(self, unit: Any) -> None:
        self._hook = functools.partial(_before_submodule, unit)
        self._key = RemovableHandle(OrderedDict()).id
        self._modules: list[nn.Module] = []
        self._pauses = 0

    def watch(self, modules: list[nn.Module]) -> None:
        self.pause()
        self._modules = modules
        for module in modules:
            module._forward_pre_hooks_with_kwargs[self._key] = True
        self.resume()

    def pause(self) -> None:
        self._pauses += 1
        if self._pauses == 1:
            for module in self._modules:
                module._forward_pre_hooks.pop(self._key, None)

    def resume(self) -> None:
        self._pauses -= 1
        if not self._pauses:
            for module in self._modules:
                hooks: Any = module._forward_pre_hooks
                hooks[self._key] = self._hook
                hooks.move_to_end(self._key, last=False)

    def take_over(self, original: "SubmoduleCalls", memo: dict[Any, Any]) -> None:
        """Continues `original` in a deep copy, whose modules carry its hook already."""
        self._key, self._modules = original._key, copy.deepcopy(original._modules, memo)


@eager
def _before_submodule(unit: Any, module: nn.Module, args: object, kwargs: object) -> Any:
    if all(owner.weights.holders or not owner.weights.shards for owner in unit.owners):
        return None
    # Its parameters may be whole already, within unsharded() or through another unit.
    if not any(
        (shard := shard_of(each)) and each is shard.parameter for each in module.parameters()
    ):
        return None
    inputs = unit.begin_call((args, kwargs))

    @eager
    def after(_module: nn.Module, _inputs: object, output: object) -> None:
        handle.remove()
        unit.end_call(output)

    handle = module.register_forward_hook(after, always_call=True)
    return inputs
