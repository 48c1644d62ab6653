"""`scale=` and `shift=`, as the shapes and float64 values that the library takes."""

import array
import itertools
import math
import numbers
from typing import Any, TypeAlias

from tensorpier import _core
from tensorpier._errors import Error, InvalidArgument, OutOfRange, WrongType
from tensorpier._inputs import source_view

Term: TypeAlias = tuple[tuple[int, ...], bytes]

_MAX_DIMS = 32
_NOT_ARRAYS = (numbers.Real, list, tuple, range, bytes, bytearray)


def terms(scale: Any, shift: Any, dst: _core.View) -> tuple[Term | None, Term | None]:
    """For one destination, or a view of its shape."""
    if scale is None and shift is None:
        return None, None
    both = Terms(scale, shift)
    both.check(dst)
    return both.values


class Terms:
    """A broadcast array is cut down to what it stores, so the library cannot check its shape."""

    def __init__(self, scale: Any, shift: Any) -> None:
        self.uncut_shapes: dict[str, tuple[int, ...]] = {}
        self.values = self._read(scale, "scale"), self._read(shift, "shift")

    def check(self, dst: _core.View) -> None:
        for name, shape in self.uncut_shapes.items():
            extents = itertools.zip_longest(reversed(shape), reversed(dst.shape))
            if any(given not in (None, 1, wanted) for given, wanted in extents):
                raise InvalidArgument(
                    f"the copy's {name}: shape mismatch: cannot broadcast {shape} to {dst.shape}"
                )

    def _read(self, value: Any, name: str) -> Term | None:
        try:
            if value is None or isinstance(value, _NOT_ARRAYS):
                return None if value is None else _term(value, _MAX_DIMS)
            view = source_view(value)
            if 0 in view.strides:
                self.uncut_shapes[name] = view.shape
                view = view[tuple(slice(None if stride else 1) for stride in view.strides)]
            return _of_view(view)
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
    return _of_view(source_view(value))


def _of_view(view: _core.View) -> Term:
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
