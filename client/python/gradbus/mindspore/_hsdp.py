"""`gradbus.mindspore.hsdp()`, and the unit that gathers a Cell's parameters around its calls."""

import copy
import functools
import weakref
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, TypeVar

import mindspore as ms
import numpy as np
from mindspore import nn

from gradbus._errors import UnsupportedError
from gradbus._fence import Fence
from gradbus._hsdp.layout import Layout, lay_out, parameter_dtype
from gradbus._hsdp.options import Options, invalid_argument, parse_options
from gradbus._hsdp.unit import Unit, check_unmanaged, tensors_in, unit_of
from gradbus._state.startup import initial_broadcast
from gradbus.mindspore import _patches
from gradbus.mindspore._cells import claim_parameters, extend, original_class
from gradbus.mindspore._gradients import note_parameters
from gradbus.mindspore._job import job, synchronize
from gradbus.mindspore._shards import Shard, WriteBack, link, shard_of

Cell = TypeVar("Cell")
# The statistics of batch normalization. They are each rank's own, like PyTorch's buffers.
_STATISTICS = ("moving_mean", "moving_variance", "running_mean", "running_var")


def hsdp_sync_stream() -> None:
    """Waits for what MindSpore has queued. The gradients that it returns need no such call."""
    synchronize()


def _layout(name: str, parameter: Any, options: Options) -> Layout:
    dtype = parameter_dtype(name, parameter.dtype)
    if dtype.name == "bfloat16":
        raise UnsupportedError(
            f"parameter {name!r} is bfloat16, which MindSpore's CPU build cannot compute with; "
            "keep it in float32, and pass reduce_dtype=mindspore.bfloat16"
        )
    if name.rpartition(".")[2] in _STATISTICS and not parameter.requires_grad:
        options = replace(options, shard_size=1)
    # MindSpore's optimizers refuse a parameter without elements.
    return lay_out(
        name, parameter, parameter.shape, dtype, options, job().gradients, empty_chunks=False
    )


def _cut_into_chunks(cell: Any, options: Options) -> list[tuple[Options, Layout, Any]]:
    """Leaves this rank's rows of rank 0's values in the parameters that no unit has yet."""
    own = {name: each for name, each in cell.parameters_and_names() if shard_of(each) is None}
    layouts = [_layout(name, each, options) for name, each in own.items()]
    job().check_ranks_agree(options, [(each, own[each.name].requires_grad) for each in layouts])
    wholes = [np.array(each.init_data().asnumpy()) for each in own.values()]
    with initial_broadcast(job().parameters, cell) as wanted:
        if wanted:
            job().broadcast(layouts, wholes)
    for layout, whole in zip(layouts, wholes, strict=True):
        rows = whole[layout.rows].copy() if layout.sharded else whole
        own[layout.name].assign_value(ms.Tensor(rows))
    return [(options, layout, own[layout.name]) for layout in layouts]


def _gather_into(shards: list[Shard], wholes: list[Any]) -> list[Fence]:
    """Gathers the chunks. A replicated parameter has a shard group of one, so it is copied."""
    chunks = [shard.chunk.asnumpy() for shard in shards]
    return job().gather(
        [shard.layout for shard in shards], chunks, [each.asnumpy() for each in wholes]
    )


class _Regather:
    """Frees whole parameters, whose tensors the graph has saved, and gathers them again."""

    def __init__(self, wholes: dict[Shard, Any]) -> None:
        self._wholes = wholes
        self._fences: list[Fence] = []
        for whole in wholes.values():
            whole.untyped_storage().resize_(0)

    def begin(self) -> None:
        wholes, self._wholes = self._wholes, {}
        for shard, whole in wholes.items():
            whole.untyped_storage().resize_(shard.layout.nbytes)
        self._fences += _gather_into(list(wholes), list(wholes.values()))

    def finish(self) -> None:
        while self._fences:
            self._fences.pop().wait()


class CellUnit(Unit):
    def __init__(
        self, cell: Any, chunks: list[tuple[Options, Layout, Any]], *, frees: bool
    ) -> None:
        super().__init__(cell)
        self._cell = cell
        self._frees = frees
        self._own = [Shard(self, *each) for each in chunks]
        # With the tied parameters of other units.
        self._shards = claim_parameters(cell, {"__deepcopy__": _deep_copy})
        for shard in self._shards:
            shard.gatherers.append(self)
        note_parameters(self, cell.trainable_params())
        self._prefetched: tuple[list[Any], list[Fence]] | None = None
        self._prefetched_at = 0
        self._unsharded: list[Any] | None = None
        self._last_regather: Callable[[], _Regather | None] = lambda: None
        self._intercept_calls()

    def set_requires_grad_sync(self, requires_grad_sync: bool) -> None:
        """Sets the flag. Operators read it as they run, so nothing is compiled again."""
        synchronize()
        super().set_requires_grad_sync(requires_grad_sync)

    def prefetch(self) -> None:
        synchronize()
        # Once gradients have been reduced, an optimizer may have changed the chunks.
        current = self._prefetched is not None and self._prefetched_at == job().reductions
        if not current and self._unsharded is None:
            self._prefetched_at = job().reductions
            wholes = [
                ms.Tensor(np.empty(shard.layout.shape, shard.layout.dtype.name))
                for shard in self._shards
            ]
            self._prefetched = wholes, _gather_into(self._shards, wholes)

    def unshard(self) -> None:
        if self._unsharded is None:
            self._unsharded = self._take_wholes()
            self._hold(dict(zip(self._shards, self._unsharded, strict=True)).copy)

    def shard(self) -> None:
        self._prefetched = None
        if self._unsharded is not None:
            self._unsharded = None
            self._hold(None)

    def _hold(self, wholes: Callable[[], dict[Shard, Any]] | None) -> None:
        for shard in self._shards:
            shard.held = wholes

    def _intercept_calls(self) -> None:
        """Wraps the cell's `__call__`, which unlike a hook stays out of compiled graphs."""
        kind = original_class(self._cell)

        def call(cell: Any, *arguments: Any, **options: Any) -> Any:
            run = functools.partial(kind.__call__, cell, *arguments, **options)
            return run() if ms.get_context("mode") == ms.GRAPH_MODE else self._run_eagerly(run)

        extend(self._cell, {"__call__": call, "__deepcopy__": _deep_copy})

    def _take_wholes(self) -> list[Any]:
        self.prefetch()
        assert self._prefetched is not None
        (wholes, fences), self._prefetched = self._prefetched, None
        for fence in fences:
            fence.wait()
        return wholes

    def _run_eagerly(self, run: Any) -> Any:
        wholes, self._unsharded = self._unsharded, None
        outer = [None if wholes else shard.held for shard in self._shards]
        wholes = wholes or self._take_wholes()
        for unit in self.forward_prefetch:
            unit.prefetch()

        # On first use, since MindSpore may begin to record only inside the call.
        @functools.cache
        def tied() -> dict[Shard, Any]:
            return dict(zip(self._shards, link(self._shards, wholes), strict=True))

        frozen = [
            WriteBack(shard, whole)
            for shard, whole in zip(self._shards, wholes, strict=True)
            if not shard.trainable
        ]
        self._hold(tied)
        try:
            output = run()
        finally:
            for shard, held in zip(self._shards, outer, strict=True):
                shard.held = held
        for each in frozen:
            each.finish()
        if self._frees:
            self._free_until_backward(wholes, list(tensors_in(output, ms.Tensor, nn.Cell, set())))
        return output

    def _free_until_backward(self, wholes: list[Any], outputs: list[Any]) -> None:
        """Frees the whole parameters that the graph has saved, and regathers them in backward."""
        synchronize()
        returned = {output.untyped_storage().data_ptr() for output in outputs}
        outputs = [output for output in outputs if output._requires_grad]
        freed = {
            shard: whole
            for shard, whole in zip(self._shards, wholes, strict=True)
            if shard.layout.sharded and whole.untyped_storage().data_ptr() not in returned
        }
        if not outputs or not freed:
            return
        regather = _Regather(freed)
        self._last_regather = weakref.ref(regather)

        def before_backward(gradient: Any) -> Any:
            regather.begin()
            for unit in self.backward_prefetch:
                if (ahead := unit._last_regather()) is not None:
                    ahead.begin()
            regather.finish()
            return gradient

        for output in outputs:
            output.register_hook(before_backward)

    def _modules(self) -> Iterable[object]:
        return (cell for _, cell in self._cell.cells_and_names())

    def _zero_own_grads(self) -> None:
        synchronize()
        for shard in self._own:
            shard.zero()

    def _forget_step(self) -> None:
        self.shard()
        self._zero_own_grads()


def _deep_copy(cell: Any, memo: dict[Any, Any]) -> Any:
    """Copies a cell with its chunks, as a sharded model of its own. It needs no other rank."""
    synchronize()
    kind, unit = original_class(cell), unit_of(cell)
    twin = memo[id(cell)] = kind.__new__(kind)
    base, attributes = cell.__getstate__()
    if unit is not None:
        attributes = {
            name: value
            for name, value in attributes.items()
            if value is not unit and getattr(value, "__self__", None) is not unit
        }
    outermost = memo.setdefault(_deep_copy, cell) is cell
    twin.__setstate__(copy.deepcopy((base, attributes), memo))
    if outermost:
        del memo[_deep_copy]
    if unit is not None or outermost:
        pairs = zip(map(shard_of, cell.get_parameters()), twin.get_parameters(), strict=True)
        chunks = [
            (shard.options, shard.layout, chunk)
            for shard, chunk in pairs
            if shard and not shard_of(chunk)
        ]
        CellUnit(twin, chunks, frees=bool(unit and unit._frees)).syncs = bool(unit and unit.syncs)
    return twin


def hsdp(
    cell: Cell,
    shard_size: int = -1,
    threshold: int = 64,
    optimizer_level: str = "level1",
    enable_grad_accumulation: bool = False,
    grad_scale: float = 1.0,
    reduce_dtype: object = None,
    comm_async: bool = False,
    comm_fusion: bool = False,
    bucket_size: int = -1,
) -> Cell:
    """Shards the parameters that no nested `hsdp()` has, from rank 0's values, and returns `cell`.

    Every rank must call it, before it makes the optimizer. docs/sharded-training.md describes the
    arguments and the cell's new methods.
    """
    if not isinstance(cell, nn.Cell):
        raise invalid_argument("cell", type(cell), "a mindspore.nn.Cell")
    if (device := ms.get_context("device_target")) != "CPU":
        raise UnsupportedError(
            f"the device is {device}, but gradbus.mindspore runs on the CPU only"
        )
    check_unmanaged(cell, nn.Cell)
    options = parse_options(job().world_size, **locals())
    _patches.apply()
    CellUnit(cell, _cut_into_chunks(cell, options), frees=options.level == 3)
    return cell
