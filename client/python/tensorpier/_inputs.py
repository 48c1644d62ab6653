"""Turns whatever users pass into a view of its memory. Nothing here imports a framework."""

import struct
import sys
from typing import Any

from tensorpier import _core
from tensorpier._errors import ExportError, OutOfRange, ReadOnly, Unsupported, WrongType
from tensorpier._names import DeviceType, dtype_name, is_from

_MAX_VERSION = (1, 1)
_KNOWN_DEVICES = (DeviceType.CPU, DeviceType.CUDA, DeviceType.CUDA_HOST, DeviceType.CUDA_MANAGED)
_FORMAT_KINDS = (
    dict.fromkeys("bhilqn", "int")
    | dict.fromkeys("BHILQNc", "uint")
    | dict.fromkeys("efd", "float")
    | dict.fromkeys(["Zf", "Zd"], "complex")
)


def source_view(value: Any) -> _core.View:
    """A view with the values of `value`: of its own memory if possible, else of a copy."""
    return _view_of(value, writing=False)


def destination_view(value: Any) -> _core.View:
    """A view of the very memory of `value`."""
    return _view_of(value, writing=True)


def operand_view(value: Any) -> _core.View:
    """A source for a copy, which may also be one number."""
    if type(value) is bool:
        return _core.from_buffer(bytes([value]), "bool", ())
    if type(value) is int:
        if not -(2**63) <= value < 2**64:
            raise OutOfRange("the integer does not fit 64 bits")
        return _core.from_buffer(
            value.to_bytes(8, sys.byteorder, signed=value < 0),
            "int64" if value < 0 else "uint64",
            (),
        )
    if type(value) is float:
        return _core.from_buffer(struct.pack("d", value), "float64", ())
    return source_view(value)


def _view_of(value: Any, *, writing: bool) -> _core.View:
    if isinstance(value, _core.View):
        return value
    if is_from(value, "numpy", "ndarray") or is_from(value, "numpy", "generic"):
        return _from_numpy(value, writing)
    if is_from(value, "torch", "Tensor"):
        return _from_torch(value, writing)
    if writing and is_from(value, "jax", "Array"):
        raise ReadOnly("a JAX array cannot be written")
    if hasattr(value, "__dlpack__"):
        return _from_dlpack(value, writing)
    if type(value).__name__ == "PyCapsule":
        return _core.from_capsule(value)
    return _from_buffer(value)


def _from_numpy(value: Any, writing: bool) -> _core.View:
    if is_from(value, "numpy.ma", "MaskedArray"):
        raise WrongType("a masked array would lose its mask; pass filled() instead")
    if writing and is_from(value, "numpy", "generic"):
        raise ReadOnly("a NumPy scalar cannot be written")

    array = sys.modules["numpy"].asarray(value)
    native = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
    name = dtype_name(native)
    if native != array.dtype or any(stride % array.itemsize for stride in array.strides):
        if writing:
            raise ExportError("cannot write to an array that is byte-swapped or strided unevenly")
        array = array.astype(native, order="C")

    # The buffer protocol takes read-only arrays in every NumPy, but only NumPy's own dtypes.
    if native.isbuiltin == 2:
        if _bits_in(name) < 8:
            raise Unsupported(f"NumPy pads {name} to a byte; pack it, and pass it as uint8")
        array = array.view(f"u{array.itemsize}")
    return _core.from_buffer(array, name, None)


def _bits_in(name: str) -> int:
    return int("".join(filter(str.isdigit, name.partition("_")[0])))


def _from_torch(value: Any, writing: bool) -> _core.View:
    # An export drops a lazy negation without a word.
    if value.is_conj() or value.is_neg():
        if writing:
            raise ExportError("cannot write to a tensor with a lazy conjugation or negation")
        value = value.resolve_conj().resolve_neg()
    return _from_dlpack(value.detach(), writing)


def _from_dlpack(value: Any, writing: bool) -> _core.View:
    try:
        capsule = _export(value, writing)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise ExportError(f"this {type(value).__name__} cannot be exported: {error}") from error
    return _core.from_capsule(capsule)


def _export(value: Any, writing: bool) -> object:
    kind = value.__dlpack_device__()[0] if hasattr(value, "__dlpack_device__") else DeviceType.CPU
    options: dict[str, object] = {"copy": False} if writing else {}
    if kind not in _KNOWN_DEVICES:
        return value.__dlpack__(
            max_version=_MAX_VERSION, dl_device=(DeviceType.CPU.value, 0), **options
        )
    try:
        return value.__dlpack__(max_version=_MAX_VERSION, **options)
    except TypeError:  # it predates these keywords
        return value.__dlpack__()


def _from_buffer(value: Any) -> _core.View:
    try:
        memory = memoryview(value)
    except TypeError:
        raise WrongType(f"{type(value).__name__} is neither a DLPack nor a buffer object") from None

    code = memory.format.lstrip("@=<")
    if code == "?":
        return _core.from_buffer(memory, "bool", None)
    if code not in _FORMAT_KINDS:
        raise Unsupported(f"the buffer format {memory.format!r} has no equal in DLPack")
    return _core.from_buffer(memory, f"{_FORMAT_KINDS[code]}{8 * memory.itemsize}", None)
