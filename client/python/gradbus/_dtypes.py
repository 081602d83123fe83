"""The element types, by the names that NumPy and the frameworks share."""

from typing import NamedTuple

from gradbus import _C
from gradbus._errors import InvalidArgumentError


class DType(NamedTuple):
    name: str
    code: int  # Its gradbus_dtype.
    size: int

    @property
    def is_float(self) -> bool:
        return "float" in self.name


DTYPES = {name: DType(name, code, size) for code, (name, size) in enumerate(_C.DTYPES, start=1)}
ITEM_SIZES = {dtype.code: dtype.size for dtype in DTYPES.values()}


def dtype_of(kind: object) -> DType:
    """Looks up a type by its name, or by a type such as `numpy.float32` or `torch.bfloat16`."""
    name = getattr(kind, "__name__", str(kind)).rpartition(".")[2].lower()
    if name not in DTYPES:
        raise InvalidArgumentError(f"gradbus has no type {name!r}; use one of {', '.join(DTYPES)}")
    return DTYPES[name]
