"""The state of one sharded parameter, and the way from any of its tensors to that state."""

import copy
import functools
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec
from torch.utils._pytree import tree_map

from gradbus._hsdp.layout import Layout
from gradbus.torch._hsdp.meshes import as_dtensor, distribute_like, spec_for

Use = tuple[nn.Module, str]

# Reads and writes a gradient past the property that gradbus gives DTensor.
GRAD: Any = torch._C.TensorBase.grad
_REPLACED_BY = "_gradbus_replaced_by"

# By `id`, because `Module.to` drops a DTensor's attributes and refuses one with weak references.
_shards: "weakref.WeakValueDictionary[int, Shard]" = weakref.WeakValueDictionary()


@dataclass(eq=False)
class Shard:
    """One parameter. The user holds a DTensor of its chunks; autograd sees only the whole."""

    layout: Layout  # Of the part that tensor parallelism leaves this rank, if it applies.
    spec: DTensorSpec
    inner: DTensorSpec | None  # How tensor parallelism splits it.
    owner: Any  # The unit that manages it.
    uses: list[Use] = field(default_factory=list)
    parameter: Any = field(init=False)  # The user's, which is both a DTensor and a Parameter.
    own_address: int | None = None  # Where gradbus has allocated the chunk.
    whole: Tensor | None = None  # What the modules hold while they run.
    borrowed: Tensor | None = None  # What they hold within `unsharded()`.
    held_version: int = 0  # The parameter's version when the whole was last used.
    hooked: bool = False  # The whole reports its gradients.

    accumulator: Tensor | None = None
    pending: bool = False  # The accumulator holds part of the gradient.
    stale: bool = False  # What the accumulator holds was delivered or discarded.
    used: bool = False  # This rank has had a gradient for it, which is yet to be delivered.
    # The gradient's `id` and version, while it is an operation's result that nobody has seen.
    unseen: tuple[int, int] | None = None

    @property
    def chunk(self) -> Tensor:
        local: Tensor = self.parameter._local_tensor
        return local

    def set_tensor(self, role: str, tensor: Tensor | None) -> None:
        """Sets `parameter`, `whole` or `borrowed`, so that `shard_of` finds it."""
        _shards.pop(id(getattr(self, role, None)), None)
        setattr(self, role, tensor)
        if tensor is not None:
            _shards[id(tensor)] = self

    def install(self, tensor: Tensor | None) -> None:
        """Puts `tensor` into every module that uses the parameter."""
        for module, name in self.uses:
            module._parameters[name] = tensor  # type: ignore[assignment]

    def as_whole(self, gathered: Tensor) -> Tensor:
        """Returns the parameter that modules compute with, over the memory of `gathered`."""
        if self.inner is None:
            return nn.Parameter(gathered, requires_grad=False)
        spec = spec_for(self.inner.mesh, self.inner.placements, self.spec.shape, gathered.dtype)
        return as_parameter(gathered, spec, requires_grad=False)

    def chunk_of(self, whole: Tensor) -> DTensor:
        """Returns this rank's part of a plain tensor of the parameter's shape."""
        if self.inner is not None:
            return distribute_like(whole, self.parameter)
        rows = whole.detach()[self.layout.rows] if self.layout.sharded else whole.detach()
        spec = spec_for(self.spec.mesh, self.spec.placements, whole.shape, whole.dtype)
        return as_dtensor(rows, spec)

    def copy(self, memo: dict[Any, Any]) -> "Shard":
        """Returns a shard with the same values and no gradient, as part of a deep copy."""
        twin = Shard(self.layout, self.spec, self.inner, None)
        twin.set_tensor("parameter", copy.deepcopy(self.parameter, memo))
        twin.parameter._spec = self.spec
        GRAD.__set__(twin.parameter, None)
        twin.uses = copy.deepcopy(self.uses, memo)
        return twin

    def discard_accumulated(self) -> None:
        self.stale |= self.pending
        self.pending = self.used = False


def shard_of(tensor: object) -> Shard | None:
    return _shards.get(id(tensor)) or getattr(tensor, "__dict__", {}).get(_REPLACED_BY)


def as_parameter(local: Tensor, spec: DTensorSpec, *, requires_grad: bool) -> DTensor:
    parameter = as_dtensor(local, spec, requires_grad=requires_grad)
    parameter._is_param = True
    return parameter


def replace_parameter(old: Tensor, shard: Shard) -> None:
    """Frees `old`, and makes it an alias of the shard's parameter.

    A tensor cannot become a DTensor in place, and optimizers or lists may hold it already.
    """
    GRAD.__set__(old, None)
    if isinstance(old, DTensor):
        old._local_tensor = old._local_tensor.new_empty(0)
    else:
        old.data = old.new_empty(0)
    vars(old)[_REPLACED_BY] = shard
    old.__class__ = _alias_class(type(old))


@functools.cache
def _alias_class(base: type) -> type[Any]:
    def resolve(value: object) -> object:
        shard = getattr(value, "__dict__", {}).get(_REPLACED_BY)
        return shard.parameter if shard else value

    def call(
        _: type, function: Any, _types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map(resolve, (args, kwargs or {}))
        return function(*args, **kwargs)

    def alias(name: str) -> property:
        return property(
            lambda self: getattr(resolve(self), name),
            lambda self, value: setattr(resolve(self), name, value),
        )

    members = {
        "__torch_function__": classmethod(call),
        "grad": alias("grad"),
        "data": alias("data"),
    }
    return type("ReplacedParameter", (base,), {"__slots__": (), **members})
