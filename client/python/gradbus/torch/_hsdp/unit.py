"""The unit, which shards one module's parameters and hooks its forward pass."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from gradbus._errors import InvalidArgumentError, UnsupportedError
from gradbus._hsdp.options import Options
from gradbus._hsdp.unit import Unit, has_own_attribute, tensors_in, unit_of
from gradbus.torch._hsdp.eager import eager
from gradbus.torch._hsdp.gradients import Gradients
from gradbus.torch._hsdp.meshes import Meshes
from gradbus.torch._hsdp.schedule import Schedule
from gradbus.torch._hsdp.shards import Shard
from gradbus.torch._hsdp.submodule_calls import SubmoduleCalls
from gradbus.torch._hsdp.uses import Uses
from gradbus.torch._hsdp.weights import Weights


class TorchUnit(Unit):
    def __init__(
        self,
        module: nn.Module,
        options: Options,
        compute_dtype: torch.dtype | None,
        schedule: Schedule,
        meshes: Meshes,
        shards: list[Shard],
    ) -> None:
        super().__init__(module)
        self.module = module
        self.options = options
        self.schedule = schedule
        self.comm_async = options.comm_async
        self.weights = Weights(schedule.job, meshes, options, compute_dtype, shards)
        self.gradients = Gradients(self.weights, options, lambda: schedule.on_gradient(self))
        self.owners: list[Any] = [self]
        self.uses = Uses(self)
        self.submodule_calls = SubmoduleCalls(self)
        self._calls = 0  # How many calls of it have begun and not ended.
        self._unsharded = False
        for shard in shards:
            shard.owner = self

    def attach(self) -> None:
        """Puts the sharded parameters into the module, and hooks it.

        The hooks are the same functions for every unit, so that Dynamo guards none of them apart.
        """
        self.uses.follow_module(always=True)
        self.weights.follow_parameters(move=True)
        self.module.register_forward_pre_hook(_before_forward, prepend=True, with_kwargs=True)
        self.module.register_forward_hook(_after_forward, always_call=True)
        vars(self.module)["_apply"] = self._apply
        if not has_own_attribute(self.module, "no_sync"):
            vars(self.module)["no_sync"] = self.no_sync

    def prefetch(self) -> None:
        for owner in self.owners:
            owner.weights.prefetch(fresh=True)

    def unshard(self) -> None:
        if not self._unsharded and not self.is_borrowed():
            self.uses.follow_module()
            for owner in self.owners:
                owner.weights.hold(fresh=True)
            self._unsharded = True

    def shard(self) -> None:
        overwritten = self._overwritten()
        self._end_unshard()
        for owner in self.owners:
            owner.weights.drop()
        _refuse_lost_write(overwritten)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """As DDP's: backward passes within it only accumulate, and later ones deliver."""
        self.set_requires_grad_sync(False)
        try:
            yield
        finally:
            self.set_requires_grad_sync(True)

    def is_borrowed(self) -> bool:
        """Whether `unsharded()` has made the module an ordinary one."""
        holding = [owner.weights for owner in self.owners if owner.weights.shards]
        return bool(holding) and all(weights.is_borrowed() for weights in holding)

    def begin_call(self, inputs: Any) -> Any:
        """Makes the parameters whole, and returns the inputs in the type that they compute in."""
        if self.is_borrowed():
            return inputs
        self.uses.follow_module()
        self.uses.check_all_are_managed()
        self.schedule.begin_forward(self)
        self._calls += 1
        self.submodule_calls.pause()
        if (dtype := self.weights.compute_dtype) is None:
            return inputs
        return tree_map_only(Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, inputs)

    def end_call(self, output: object) -> None:
        """Undoes `begin_call`. A call that raised has no output."""
        if not self._calls:  # It was borrowed, or `begin_call` raised.
            return
        self._calls -= 1
        self.submodule_calls.resume()
        overwritten = self._overwritten()
        outputs = None if output is None else list(tensors_in(output, Tensor, nn.Module, set()))
        self.schedule.end_forward(self, outputs)
        self._end_unshard()
        if not self.schedule.is_in_step:  # Some nested units may not have run.
            self.schedule.drop_prefetches(self.uses.nested)
        _refuse_lost_write(overwritten)

    def __deepcopy__(self, memo: dict[Any, Any]) -> "TorchUnit":
        twin = memo[id(self)] = TorchUnit.__new__(TorchUnit)
        if self.weights.holders or any(s.borrowed is not None for s in self.weights.shards):
            raise UnsupportedError(
                "a module under hsdp() cannot be copied while it is unsharded; copy it between "
                "steps, or load full_state_dict() into a new one"
            )
        shards = [shard.copy(memo) for shard in self.weights.shards]
        module, weights = copy.deepcopy(self.module, memo), self.weights
        TorchUnit.__init__(
            twin, module, self.options, weights.compute_dtype, self.schedule, weights.meshes, shards
        )
        twin.weights.follow_parameters(move=True)
        twin.submodule_calls.take_over(self.submodule_calls, memo)
        twin.syncs, twin.owners = self.syncs, copy.deepcopy(self.owners, memo)
        # Units prefetch only those that were copied with them, whichever came first.
        copied = memo.setdefault(TorchUnit, {})
        copied[self] = twin
        for old, new in copied.items():
            new.forward_prefetch = [copied[u] for u in old.forward_prefetch if u in copied]
            new.backward_prefetch = [copied[u] for u in old.backward_prefetch if u in copied]
        return twin

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError(
            "a module under hsdp() cannot be pickled, since it holds only this rank's chunks; save "
            "gradbus.torch.full_state_dict(module), or use torch.distributed.checkpoint"
        )

    def _apply(self, *args: Any, **kwargs: Any) -> nn.Module:
        """Stands for the method beneath `to`, `to_empty` and the casts."""
        self.shard()
        type(self.module)._apply(self.module, *args, **kwargs)
        for owner in self.owners:
            owner.weights.follow_parameters(move=True)
        return self.module

    def _overwritten(self) -> Shard | None:
        return next(filter(None, [owner.weights.overwritten() for owner in self.owners]), None)

    def _end_unshard(self) -> None:
        if self._unsharded:
            self._unsharded = False
            for owner in self.owners:
                owner.weights.release()

    def _modules(self) -> Iterable[object]:
        return self.module.modules()

    def _zero_own_grads(self) -> None:
        self.schedule.synchronize()
        self.gradients.zero()

    def _forget_step(self) -> None:
        self._unsharded = False
        self.weights.forget_step()
        self.gradients.zero()


def _refuse_lost_write(shard: Shard | None) -> None:
    if shard is not None:
        raise InvalidArgumentError(
            f"hsdp(): parameter {shard.layout.name!r} was changed in place during a forward pass "
            "or after unshard(), where the change would not reach its chunks; change it between "
            "steps, or within `with gradbus.torch.unsharded(module):`"
        )


@eager
def _before_forward(module: nn.Module, args: object, kwargs: object) -> Any:
    return unit_of(module).begin_call((args, kwargs))


@eager
def _after_forward(module: nn.Module, _inputs: object, output: object) -> None:
    unit_of(module).end_call(output)


class ForwardMethod:
    """A method of a sharded module that runs with the module's parameters whole."""

    def __init__(self, unit: TorchUnit, method: Callable[..., Any]) -> None:
        functools.update_wrapper(self, method, updated=())
        self._module, self._method = unit.module, method

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        output = None
        try:
            args, kwargs = _before_forward(self._module, args, kwargs)
            output = self._method(*args, **kwargs)
        finally:
            _after_forward(self._module, None, output)
        return output
