"""`scale=` and `shift=`, as the shapes and float64 values that the library takes."""

import array
import math
import numbers
from typing import Any, TypeAlias

from tensorpier import _core
from tensorpier._errors import Error, InvalidArgument, OutOfRange, WrongType
from tensorpier._inputs import source_view

Term: TypeAlias = tuple[tuple[int, ...], bytes]

_MAX_DIMS = 32


def terms(scale: Any, shift: Any) -> tuple[Term | None, Term | None]:
    return _named(scale, "scale"), _named(shift, "shift")


def _named(value: Any, name: str) -> Term | None:
    try:
        return None if value is None else _term(value, _MAX_DIMS)
    except Error as error:
        error.args = (f"the copy's {name}: {error}",)
        raise


def _term(value: Any, dims_left: int) -> Term:
    if isinstance(value, numbers.Real):
        return _of_number(value)
    if isinstance(value, list | tuple | range):
        return _of_sequence(value, dims_left)
    if isinstance(value, bytes | bytearray):
        raise WrongType("bytes are not numbers; give them a dtype")

    view = source_view(value)
    values = bytearray(8 * math.prod(view.shape))
    _core.copy(_core.from_buffer(values, "float64", view.shape), view)
    return view.shape, bytes(values)


def _of_number(value: numbers.Real) -> Term:
    try:
        return (), array.array("d", [float(value)]).tobytes()
    except OverflowError:
        raise OutOfRange("the number does not fit float64") from None


def _of_sequence(items: list[Any] | tuple[Any, ...] | range, dims_left: int) -> Term:
    if not dims_left:
        raise InvalidArgument(f"it passes the limit of {_MAX_DIMS} dimensions")
    rows = [_term(item, dims_left - 1) for item in items]
    shapes = {shape for shape, _ in rows} or {()}
    if len(shapes) > 1:
        raise InvalidArgument(f"its items differ in shape: {', '.join(map(str, sorted(shapes)))}")
    return (len(rows), *shapes.pop()), b"".join(values for _, values in rows)
