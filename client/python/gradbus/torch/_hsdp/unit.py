"""`hsdp()` itself, and the unit that hooks a module's forward pass."""

import functools
from collections.abc import Iterable
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gradbus._errors import InvalidArgumentError
from gradbus._hsdp.job import Job
from gradbus._hsdp.layout import Layout, lay_out, parameter_dtype
from gradbus._hsdp.options import Options, invalid_argument, parse_options
from gradbus._hsdp.unit import Unit, check_unmanaged, tensors_in
from gradbus.torch._backend.process_group import ProcessGroup, agree_on_ticket
from gradbus.torch._hsdp.gradients import Gradients
from gradbus.torch._hsdp.schedule import Schedule, Scheduled
from gradbus.torch._hsdp.shards import Weights, shard_of

Module = TypeVar("Module", bound=nn.Module)

# The key is the default process group, or None without one.
_schedules: dict[object, Schedule] = {}


def _schedule() -> Schedule:
    world = dist.group.WORLD
    if world not in _schedules:
        _schedules.clear()
        if world is None:
            job = Job("torch")
        else:
            ticket = agree_on_ticket(dist.distributed_c10d._get_default_store())
            timeout = world.timeout.total_seconds() if isinstance(world, ProcessGroup) else None
            job = Job("torch", ticket, world.rank(), world.size(), timeout)
            if isinstance(world, ProcessGroup):
                job.end_with(world.group)
        _schedules[world] = Schedule(job)
    return _schedules[world]


def hsdp_sync_stream() -> None:
    """Waits for the gradients, which with `comm_async=True` are valid only after this."""
    for schedule in _schedules.values():
        schedule.synchronize()


@functools.cache
def _sync_before_every_optimizer_step() -> None:
    register_optimizer_step_pre_hook(lambda *_: hsdp_sync_stream())


def _layout(name: str, parameter: nn.Parameter, options: Options, job: Job) -> Layout:
    dtype = parameter_dtype(name, parameter.dtype)
    if nn.parameter.is_lazy(parameter) or parameter.is_meta:
        raise InvalidArgumentError(
            f"parameter {name!r} has no values yet; give it some before hsdp()"
        )
    return lay_out(name, parameter, parameter.shape, dtype, options, job.gradients)


class TorchUnit(Unit):
    def __init__(self, module: nn.Module, options: Options, schedule: Schedule) -> None:
        own = {name: each for name, each in module.named_parameters() if shard_of(each) is None}
        layouts = [_layout(name, each, options, schedule.job) for name, each in own.items()]
        if len(devices := {str(each.device) for each in own.values()}) > 1:
            raise InvalidArgumentError(
                f"the parameters lie on {' and '.join(sorted(devices))}; move them to one device"
            )
        trainable = [each.requires_grad for each in own.values()]
        schedule.job.check_ranks_agree(options, list(zip(layouts, trainable, strict=True)))

        super().__init__(module)
        self.module = module
        self.schedule = schedule
        self.comm_async = options.comm_async
        self.weights = Weights(self, schedule.job, options.level, list(own.values()), layouts)
        self.gradients = Gradients(self.weights, options, lambda: schedule.on_gradient(self))
        self.owners: list[Scheduled] = [self]
        self._unsharded = False
        self._claim_parameters()
        module.register_forward_pre_hook(lambda *_: schedule.begin_forward(self), prepend=True)
        module.register_forward_hook(self._after_forward, always_call=True)

    def prefetch(self) -> None:
        for owner in self.owners:
            owner.weights.prefetch(fresh=True)

    def unshard(self) -> None:
        if not self._unsharded:
            for owner in self.owners:
                owner.weights.hold(fresh=True)
            self._unsharded = True

    def shard(self) -> None:
        self._end_unshard()
        for owner in self.owners:
            owner.weights.drop()

    def _end_unshard(self) -> None:
        if self._unsharded:
            self._unsharded = False
            for owner in self.owners:
                owner.weights.release()

    def _claim_parameters(self) -> None:
        """Registers every use of a parameter that no nested unit has registered."""
        for module in self.module.modules():
            for name, parameter in module._parameters.items():
                shard = shard_of(parameter)
                if shard is not None and (module, name) not in shard.uses:
                    shard.uses.append((module, name))
                    if shard.owner not in self.owners:
                        self.owners.append(shard.owner)

    def _after_forward(self, _module: nn.Module, _inputs: object, output: object) -> None:
        # A forward pass that raised has no output.
        self.schedule.end_forward(
            self, None if output is None else list(tensors_in(output, Tensor, nn.Module, set()))
        )
        self._end_unshard()

    def _modules(self) -> Iterable[object]:
        return self.module.modules()

    def _zero_own_grads(self) -> None:
        self.schedule.synchronize()
        self.gradients.zero()

    def _forget_step(self) -> None:
        self._unsharded = False
        self.weights.forget_step()
        self.gradients.zero()


def hsdp(
    module: Module,
    shard_size: int = -1,
    threshold: int = 64,
    optimizer_level: str = "level1",
    enable_grad_accumulation: bool = False,
    grad_scale: float = 1.0,
    reduce_dtype: torch.dtype | None = None,
    comm_async: bool = False,
    comm_fusion: bool = False,
    bucket_size: int = -1,
) -> Module:
    """Shards the parameters that no nested `hsdp()` has, from rank 0's values. Returns `module`.

    Every rank must call it. docs/sharded-training.md describes the arguments and the new methods.
    """
    if not isinstance(module, nn.Module):
        raise invalid_argument("module", type(module), "a torch.nn.Module")
    check_unmanaged(module, nn.Module)
    schedule = _schedule()
    options = parse_options(schedule.job.world_size, **locals())
    if options.comm_async:
        _sync_before_every_optimizer_step()
    TorchUnit(module, options, schedule)
    return module
