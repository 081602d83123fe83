"""The element types, by the names that NumPy and the frameworks share."""

from string import ascii_lowercase
from typing import NamedTuple

from gradbus._errors import InvalidArgumentError


class DType(NamedTuple):
    name: str
    code: int  # Its gradbus_dtype.
    size: int

    @property
    def is_float(self) -> bool:
        return "float" in self.name


# The names are in the order of gradbus_dtype.
_NAMES = "float32 bfloat16 float16 float64 int8 uint8 int16 uint16 int32 uint32 int64 uint64"
DTYPES = {
    name: DType(name, code, int(name.lstrip(ascii_lowercase)) // 8)
    for code, name in enumerate(_NAMES.split(), start=1)
}


def dtype_of(kind: object) -> DType:
    """Looks up a type by its name, or by a type such as `numpy.float32` or `torch.bfloat16`."""
    name = getattr(kind, "__name__", str(kind)).rpartition(".")[2].lower()
    if name not in DTYPES:
        raise InvalidArgumentError(f"gradbus has no type {name!r}; use one of {', '.join(DTYPES)}")
    return DTYPES[name]
