"""The element types, by the names that NumPy and the frameworks share."""

from typing import NamedTuple

from gradbus._errors import InvalidArgumentError


class DType(NamedTuple):
    name: str
    code: int  # Its gradbus_dtype.
    size: int

    @property
    def is_float(self) -> bool:
        return "float" in self.name


DTYPES = {
    name: DType(name, code, size)
    for code, (name, size) in enumerate(
        (
            ("float32", 4),
            ("bfloat16", 2),
            ("float16", 2),
            ("float64", 8),
            ("int8", 1),
            ("uint8", 1),
            ("int16", 2),
            ("uint16", 2),
            ("int32", 4),
            ("uint32", 4),
            ("int64", 8),
            ("uint64", 8),
        ),
        start=1,
    )
}


def dtype_of(kind: object) -> DType:
    """Takes a name, or a type such as `numpy.float32` or `torch.bfloat16`."""
    name = getattr(kind, "__name__", str(kind)).rpartition(".")[2].lower()
    if name not in DTYPES:
        raise InvalidArgumentError(f"gradbus has no type {name!r}; use one of {', '.join(DTYPES)}")
    return DTYPES[name]
