"""`gradbus.mindspore.hsdp()`, and the unit that gathers a Cell's parameters around its calls."""

import atexit
import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import mindspore as ms
import numpy as np
from mindspore import nn
from mindspore.common.api import _pynative_executor  # runtime.synchronize() refuses the CPU.

from gradbus._errors import UnsupportedError
from gradbus._exit import leave_at_exit
from gradbus._fence import Fence
from gradbus._hsdp.job import Job
from gradbus._hsdp.layout import Layout, lay_out, parameter_dtype
from gradbus._hsdp.options import Options, invalid_argument, parse_options
from gradbus._hsdp.unit import Unit, check_unmanaged, tensors_in
from gradbus.mindspore._shards import Shard

Cell = TypeVar("Cell")
_ATTRIBUTE = "_gradbus_shard"


@functools.cache
def _job() -> Job:
    job = Job("mindspore")
    for group in (job.gradients, job.parameters):
        group._drain_callbacks.add(_drain)
        group._handle.flush_callbacks.add(_flush)
        # MindSpore's own exit handler frees its tensors, and runs after this one.
        atexit.register(leave_at_exit, group._handle, may_defer=False)
    return job


def _flush(_timeout: float | None) -> None:
    """Waits for the queued operators. MindSpore raises a failure of theirs only once."""
    _pynative_executor.sync()


def _drain() -> None:
    with contextlib.suppress(RuntimeError):
        _pynative_executor.sync()


def hsdp_sync_stream() -> None:
    """Waits for what MindSpore has queued. The gradients that it returns need no such call."""
    _pynative_executor.sync()


def _shard_of(parameter: object) -> Shard | None:
    shard: Shard | None = vars(parameter).get(_ATTRIBUTE)
    return shard


def _layout(name: str, parameter: Any, options: Options) -> Layout:
    dtype = parameter_dtype(name, parameter.dtype)
    if dtype.name == "bfloat16":
        raise UnsupportedError(
            f"parameter {name!r} is bfloat16, which MindSpore's CPU build cannot compute with; "
            "keep it in float32, and pass reduce_dtype=mindspore.bfloat16"
        )
    # MindSpore's optimizers refuse a parameter without elements.
    return lay_out(
        name, parameter, parameter.shape, dtype, options, _job().gradients, empty_chunks=False
    )


def _gather_into(shards: list[Shard], wholes: list[Any]) -> list[Fence]:
    """Gathers the chunks. A replicated parameter has a shard group of one, so it is copied."""
    chunks = [shard.chunk.asnumpy() for shard in shards]
    return _job().gather(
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


class _ParameterProperty(property):
    """Replaces a cell's parameter. The graph compiler reads `fget`, and Python calls `__get__`."""

    def __init__(self, shard: Shard) -> None:
        gather, chunk = shard.in_graph, shard.chunk

        def gathered(self: object) -> Any:
            return gather(chunk)  # type: ignore[misc]

        def replicated(self: object) -> Any:
            return chunk

        super().__init__(gathered if shard.layout.sharded else replicated)
        self._shard = shard

    def __get__(self, cell: object, owner: type | None = None) -> Any:
        if cell is None:
            return self
        return self._shard.chunk if self._shard.held is None else self._shard.held()[self._shard]


def _extend(cell: Any, members: Mapping[str, Any]) -> None:
    """Gives a cell a class of its own. The compiler sees no property that is only inherited."""
    kind = type(cell)
    properties = {
        name: member
        for name, member in vars(kind).items()
        if isinstance(member, _ParameterProperty)
    }
    cell.__class__ = type(kind.__name__, (kind,), {**properties, **members})


class _FullParameters(ms._Function):  # type: ignore[misc]
    """Links a call's full parameters to their chunks, so that all get a gradient if any does."""

    @staticmethod
    def forward(context: Any, shards: list[Shard], wholes: list[Any], *chunks: Any) -> Any:
        context.shards = shards
        return tuple(wholes)

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        zeros = [
            ms.Tensor(shard.stash_gradient(gradient.asnumpy()))
            for shard, gradient in zip(context.shards, gradients, strict=True)
        ]
        return None, None, *zeros


class CellUnit(Unit):
    def __init__(self, cell: Any, options: Options) -> None:
        own = {name: each for name, each in cell.parameters_and_names() if _shard_of(each) is None}
        layouts = [_layout(name, each, options) for name, each in own.items()]
        _job().check_ranks_agree(
            options, [(layout, own[layout.name].requires_grad) for layout in layouts]
        )
        values = [np.array(each.init_data().asnumpy()) for each in own.values()]
        _job().broadcast(layouts, values)

        super().__init__(cell)
        self._cell = cell
        self._frees = options.level == 3
        self._own = []
        for layout, value in zip(layouts, values, strict=True):
            self._own.append(Shard(self, _job(), options, layout, own[layout.name], value))
            vars(own[layout.name])[_ATTRIBUTE] = self._own[-1]
        self._shards = self._claim_parameters()  # With the tied parameters of other units.
        self._prefetched: tuple[list[Any], list[Fence]] | None = None
        self._prefetched_at = 0
        self._unsharded: list[Any] | None = None
        self._last_regather: Callable[[], _Regather | None] = lambda: None
        self._intercept_calls()

    def set_requires_grad_sync(self, requires_grad_sync: bool) -> None:
        """Sets the flag. Operators read it as they run, so nothing is compiled again."""
        _pynative_executor.sync()
        super().set_requires_grad_sync(requires_grad_sync)

    def prefetch(self) -> None:
        _pynative_executor.sync()
        # Once gradients have been reduced, an optimizer may have changed the chunks.
        current = self._prefetched is not None and self._prefetched_at == _job().reductions
        if not current and self._unsharded is None:
            self._prefetched_at = _job().reductions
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

    def _claim_parameters(self) -> list[Shard]:
        shards: dict[Shard, None] = {}
        for _, cell in self._cell.cells_and_names():
            properties = {}
            for name, parameter in cell._params.items():
                shard = None if parameter is None else _shard_of(parameter)
                if shard is not None and not isinstance(
                    getattr(type(cell), name, None), _ParameterProperty
                ):
                    properties[name] = _ParameterProperty(shard)
                    shards[shard] = None
            if properties:
                _extend(cell, properties)
        return list(shards)

    def _intercept_calls(self) -> None:
        """Wraps the cell's `__call__`, which unlike a hook stays out of compiled graphs."""
        kind = type(self._cell)

        def call(cell: Any, *arguments: Any, **options: Any) -> Any:
            run = functools.partial(kind.__call__, cell, *arguments, **options)
            return run() if ms.get_context("mode") == ms.GRAPH_MODE else self._run_eagerly(run)

        _extend(self._cell, {"__call__": call})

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
            # Given the parameter itself, MindSpore would expect a gradient of its first shape.
            chunks = [shard.chunk.view(shard.chunk.shape) for shard in self._shards]
            return dict(
                zip(self._shards, _FullParameters.apply(self._shards, wholes, *chunks), strict=True)
            )

        self._hold(tied)
        try:
            output = run()
        finally:
            for shard, held in zip(self._shards, outer, strict=True):
                shard.held = held
        if self._frees:
            self._free_until_backward(wholes, list(tensors_in(output, ms.Tensor, nn.Cell, set())))
        return output

    def _free_until_backward(self, wholes: list[Any], outputs: list[Any]) -> None:
        """Frees the whole parameters that the graph has saved, and regathers them in backward."""
        _pynative_executor.sync()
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
        _pynative_executor.sync()
        for shard in self._own:
            shard.zero()

    def _forget_step(self) -> None:
        self.shard()
        self._zero_own_grads()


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
    options = parse_options(_job().world_size, **locals())
    CellUnit(cell, options)
    return cell


def full_state_dict(cell: Any) -> dict[str, Any]:
    """Returns whole parameters, for `mindspore.save_checkpoint`. Every rank must call it."""
    state = {}
    for name, parameter in cell.parameters_and_names():
        shard, values = _shard_of(parameter), parameter.asnumpy()
        whole = values.copy() if shard is None else shard.gather(values)
        state[name] = ms.Parameter(ms.Tensor(whole), name=name)
    return state
