"""The operations among the methods of c10d's process group, and the forms of their arguments."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple

from torch import Tensor
from torch._C import _distributed_c10d as c10d

from gradbus._errors import InvalidArgumentError
from gradbus.torch._backend import operations

# Parameters, each with the number of lists around its tensors, or None if it holds none.
_Parameters = dict[str, int | None]
_IN_PLACE: _Parameters = {"tensor": 1}
_SINGLE: _Parameters = {"output": 0, "input": 0}
_LISTS: _Parameters = {"output": 1, "input": 1}
_GATHERING: _Parameters = {"output": 2, "input": 1}
_SCATTERING: _Parameters = {"output": 1, "input": 2}
_SPLITS: _Parameters = {**_SINGLE, "output_split_sizes": None, "input_split_sizes": None}


class Method(NamedTuple):
    submit: Callable[..., int]
    event: str  # Its name in a profile, as Gloo has it.
    parameters: _Parameters  # In the full form, where the options follow them.
    options: Any = None  # Their class. Messages have none.

    @property
    def tensor_arguments(self) -> int:
        return sum(depth is not None for depth in self.parameters.values())

    def bind(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, ...]:
        """Converts the arguments of any of c10d's overloads to the full form."""
        named = dict(zip(self.parameters, args, strict=False))
        settings = list(args[len(named) :])
        for keyword, value in keywords.items():
            # Overloads call one parameter "input", "input_tensor" or "input_tensors".
            name = keyword if keyword in self.parameters else keyword.split("_")[0].rstrip("s")
            if name in self.parameters:
                named[name] = value
            elif keyword in ("opts", "op", "root", "timeout"):
                settings.append(value)
            else:
                raise TypeError(f"{self.event} has no argument {keyword!r}")
        if missing := [name for name in self.parameters if name not in named]:
            raise TypeError(f"{self.event} lacks its argument {missing[0]!r}")
        bound = [_nested(named[name], depth) for name, depth in self.parameters.items()]
        return (*bound, options_of(self.options, settings)) if self.options else tuple(bound)


def options_of(options_class: Any, settings: list[Any]) -> Any:
    """Returns c10d's options, from those or from any of a root, a reduction and a timeout."""
    options = options_class()
    for setting in settings:
        if hasattr(setting, "timeout"):
            return setting
        if isinstance(setting, timedelta):
            options.timeout = setting
        elif isinstance(setting, int):
            options.rootRank = setting
        elif setting is not None:
            options.reduceOp = setting
    return options


def first_tensor(args: tuple[Any, ...]) -> Tensor:
    """Returns the first tensor of a call, whose device is that of all."""
    for entry in args[:2]:
        while entry.__class__ in (list, tuple) and entry:
            entry = entry[0]
        if isinstance(entry, Tensor):
            return entry
    raise InvalidArgumentError("the operation has no tensor; pass at least one")


def _nested(value: Any, depth: int | None) -> Any:
    """Adds the outer lists that callers of the group's own methods may leave out."""
    if not depth:
        return value
    if isinstance(value, Tensor):
        value = [value]
    return [list(value)] if depth == 2 and value and isinstance(value[0], Tensor) else list(value)


def _method(names: str, *fields: Any) -> dict[str, Method]:
    return dict.fromkeys(names.split(), Method(*fields))


# The outer lists of these have an entry for each device of the rank. NCCL too allows only one.
TAKE_ONE_TENSOR = frozenset(
    ("allreduce", "reduce", "broadcast", "allgather", "reduce_scatter", "gather", "scatter")
)

# Where there are several names, versions of PyTorch differ in which they call.
METHODS = {
    **_method("allreduce", operations.all_reduce, "all_reduce", _IN_PLACE, c10d.AllreduceOptions),
    **_method(
        "allreduce_coalesced",
        operations.all_reduce,
        "all_reduce",
        _IN_PLACE,
        c10d.AllreduceCoalescedOptions,
    ),
    **_method("reduce", operations.reduce, "reduce", _IN_PLACE, c10d.ReduceOptions),
    **_method("broadcast", operations.broadcast, "broadcast", _IN_PLACE, c10d.BroadcastOptions),
    **_method("allgather", operations.all_gather, "all_gather", _GATHERING, c10d.AllgatherOptions),
    **_method(
        "allgather_coalesced",
        operations.all_gather_by_rank,
        "all_gather",
        _GATHERING,
        c10d.AllgatherOptions,
    ),
    **_method(
        "all_gather_single _allgather_base",
        operations.all_gather_single,
        "all_gather",
        _SINGLE,
        c10d.AllgatherOptions,
    ),
    **_method(
        "all_gather_single_coalesced allgather_into_tensor_coalesced",
        operations.all_gather_coalesced,
        "all_gather",
        _LISTS,
        c10d.AllgatherOptions,
    ),
    **_method(
        "reduce_scatter",
        operations.reduce_scatter,
        "reduce_scatter",
        _SCATTERING,
        c10d.ReduceScatterOptions,
    ),
    **_method(
        "reduce_scatter_single _reduce_scatter_base",
        operations.reduce_scatter_single,
        "reduce_scatter",
        _SINGLE,
        c10d.ReduceScatterOptions,
    ),
    **_method(
        "reduce_scatter_single_coalesced reduce_scatter_tensor_coalesced",
        operations.reduce_scatter_coalesced,
        "reduce_scatter",
        _LISTS,
        c10d.ReduceScatterOptions,
    ),
    **_method("gather", operations.gather, "gather", _GATHERING, c10d.GatherOptions),
    **_method(
        "gather_single gather_into_tensor",
        operations.gather_single,
        "gather",
        _SINGLE,
        c10d.GatherOptions,
    ),
    **_method("scatter", operations.scatter, "scatter", _SCATTERING, c10d.ScatterOptions),
    **_method("alltoall", operations.all_to_all, "all_to_all", _LISTS, c10d.AllToAllOptions),
    **_method(
        "all_to_all_single alltoall_base",
        operations.all_to_all_single,
        "all_to_all",
        _SPLITS,
        c10d.AllToAllOptions,
    ),
    **_method("send", operations.send, "send", {**_IN_PLACE, "dstRank": None, "tag": None}),
    **_method("recv", operations.recv, "recv", {**_IN_PLACE, "srcRank": None, "tag": None}),
    **_method(
        "recv_anysource", operations.recv_any_source, "recvAnySource", {**_IN_PLACE, "tag": None}
    ),
}
