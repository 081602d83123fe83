"""A view of gathered rows of a DTensor, whose changes reach the chunks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec
from torch.utils._pytree import tree_map_only

from gradbus.torch._hsdp.meshes import as_dtensor


class GatheredCopy:
    """The copy of a DTensor's values that DTensor makes to index it across its chunks."""

    def __init__(self, source: DTensor, local: Tensor, spec: DTensorSpec) -> None:
        self._source, self._local, self._spec = source, local, spec

    def write_back(self, view: Tensor) -> None:
        """Copies the elements under `view` to the source. The others may be out of date."""
        local = self._local
        marks = local.new_zeros(local.untyped_storage().nbytes() // local.itemsize)
        marks.as_strided(view.shape, view.stride(), view.storage_offset()).fill_(1)
        marks = marks.as_strided(local.shape, local.stride(), local.storage_offset())
        changed, values = (
            as_dtensor(each, self._spec).redistribute(placements=self._source.placements)
            for each in (marks, local)
        )
        chunk = self._source._local_tensor
        chunk.copy_(torch.where(changed._local_tensor != 0, values._local_tensor, chunk))


class WriteThroughView(Tensor):
    """The local tensor of `weight[3]` and the like. DTensor alone would lose what it is given."""

    elements: Tensor
    copy_of: GatheredCopy
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, view: Tensor, copy_of: GatheredCopy) -> "WriteThroughView":
        wrapper = Tensor._make_wrapper_subclass(
            cls,
            view.shape,
            view.stride(),
            view.storage_offset(),
            dtype=view.dtype,
            device=view.device,
        )
        wrapper.elements, wrapper.copy_of = view, copy_of
        return wrapper

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.elements)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.elements.clone().__reduce_ex__(protocol)

    def numpy(self, *, force: bool = False) -> Any:
        return self.elements.numpy(force=force)

    def tolist(self) -> Any:
        return self.elements.tolist()

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, _types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        plain_args, plain_kwargs = tree_map_only(cls, lambda x: x.elements, (args, kwargs or {}))
        result = operator(*plain_args, **plain_kwargs)
        if operator.is_view:
            return tree_map_only(Tensor, lambda view: cls(view, args[0].copy_of), result)
        given = {
            **dict(zip((a.name for a in operator._schema.arguments), args, strict=False)),
            **(kwargs or {}),
        }
        for argument in operator._schema.arguments:
            if argument.alias_info and argument.alias_info.is_write:
                written = given.get(argument.name)
                for each in written if isinstance(written, (list, tuple)) else [written]:
                    if isinstance(each, cls):
                        each.copy_of.write_back(each.elements)
                        result = each if result is each.elements else result
        return result
