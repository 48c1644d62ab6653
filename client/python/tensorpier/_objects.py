"""Any picklable object as a record: its arrays are tensors, and the rest is one tensor of bytes.

Each array leaves a placeholder in the pickle, as an out-of-band buffer, which the unpickler fills
with the next tensor.
"""

import copyreg
import ctypes
import importlib
import io
import pickle
import sys
from multiprocessing.reduction import ForkingPickler
from typing import Any

from tensorpier._errors import Error
from tensorpier._inputs import source_view
from tensorpier._names import is_from
from tensorpier._tensor import Tensor

_PICKLE = "pickle"
_PLACEHOLDER = pickle.PickleBuffer(bytearray())

# A smaller array is cheaper to pickle, and then keeping it does not keep the record's memory.
_LEAST_ARRAY_BYTES = 1024


def pack(item: object, least_bytes: int = _LEAST_ARRAY_BYTES) -> dict[str, Any]:
    """A flat value to send. It shares the memory of the item's arrays of `least_bytes` or more."""
    file = io.BytesIO()
    packer = _Packer(file, least_bytes)
    packer.dump(item)
    packer.leaves[_PICKLE] = file.getbuffer()
    return packer.leaves


def unpack(tensors: dict[str, Tensor]) -> Any:
    """The item, whose arrays share the memory of the tensors."""
    return pickle.loads(memoryview(tensors.pop(_PICKLE)), buffers=tensors.values())


def _is_in_band(buffer: pickle.PickleBuffer) -> bool:
    return buffer is not _PLACEHOLDER


class _Packer(pickle.Pickler):
    def __init__(self, file: io.BytesIO, least_bytes: int) -> None:
        super().__init__(file, 5, buffer_callback=_is_in_band)
        self.leaves: dict[str, Any] = {}
        self._least_bytes = least_bytes

    def reducer_override(self, item: Any) -> Any:
        kind = type(item)
        if kind is Tensor:
            return _same, (self._take(item),)
        if kind is getattr(sys.modules.get("numpy"), "ndarray", None):
            return self._reduce_array(item)
        if is_from(item, "torch", "Tensor"):
            return self._reduce_torch(item)

        # PyTorch's own sharing would need the producer to outlive the item.
        if kind.__module__ == "torch.storage" or kind in copyreg.dispatch_table:
            return NotImplemented
        reduce = ForkingPickler._extra_reducers.get(kind)  # type: ignore[attr-defined]
        return reduce(item) if reduce else NotImplemented

    def _take(self, leaf: Any) -> pickle.PickleBuffer:
        self.leaves[str(len(self.leaves))] = leaf
        return _PLACEHOLDER

    def _reduce_array(self, array: Any) -> Any:
        dtype = array.dtype
        if array.nbytes < self._least_bytes or dtype.hasobject or array.ndim > 31:
            return array.__reduce__()
        transposed = array.flags.f_contiguous and not array.flags.c_contiguous
        rows = array.T if transposed else array
        if dtype.isbuiltin == 1 and dtype.char not in "gG":
            return _restore_array, (self._take(rows), None, transposed)
        return _restore_array, (self._take(rows[..., None].view("uint8")), dtype, transposed)

    def _reduce_torch(self, tensor: Any) -> Any:
        torch = sys.modules["torch"]
        kind = type(tensor)
        if kind not in (torch.Tensor, torch.nn.Parameter) or not _is_dense(tensor):
            return NotImplemented

        if tensor.nbytes < self._least_bytes and _is_plain(tensor):
            data = ctypes.string_at(tensor.data_ptr(), tensor.nbytes)
            return _restore_small_torch, (data, tuple(tensor.shape), tensor.dtype)

        # The order of the strides is kept, as for channels_last.
        order = None
        rows = tensor.detach()
        if not rows.is_contiguous() and 0 not in (strides := rows.stride()):
            order = sorted(range(rows.ndim), key=lambda axis: -strides[axis])
            rows = rows.permute(order)
        try:
            view = source_view(rows)
        except Error:  # a dtype or device that DLPack lacks
            return NotImplemented
        facts = (order, tensor.requires_grad, kind is not torch.Tensor)
        return _restore_torch, (self._take(view), *facts), tensor.__dict__ or None, None, None, _set


def _is_dense(tensor: Any) -> bool:
    strided = tensor.layout is sys.modules["torch"].strided
    on_known_device = tensor.is_cpu or tensor.is_cuda
    return bool(strided and on_known_device and not tensor.is_quantized and not tensor.is_nested)


def _is_plain(tensor: Any) -> bool:
    """Whether its bytes, shape and dtype are all there is to it."""
    return bool(
        tensor.is_cpu
        and tensor.is_contiguous()
        and type(tensor) is sys.modules["torch"].Tensor
        and not (tensor.requires_grad or tensor.is_conj() or tensor.is_neg() or tensor.__dict__)
        and tensor.data_ptr()
    )


def _same(tensor: Tensor) -> Tensor:
    return tensor


def _set(target: object, attributes: dict[str, Any]) -> None:
    vars(target).update(attributes)


def _restore_array(tensor: Tensor, dtype: Any, transposed: bool) -> Any:
    array = tensor.numpy() if dtype is None else tensor.numpy().view(dtype)[..., 0]
    return array.T if transposed else array


def _restore_small_torch(data: bytes, shape: tuple[int, ...], dtype: Any) -> Any:
    # Unpickling the dtype has imported PyTorch.
    tensor = sys.modules["torch"].empty(shape, dtype=dtype, device="cpu")
    ctypes.memmove(tensor.data_ptr(), data, tensor.nbytes)
    return tensor


def _restore_torch(
    tensor: Tensor, order: list[int] | None, requires_grad: bool, is_parameter: bool
) -> Any:
    torch = importlib.import_module("torch")
    restored = torch.from_dlpack(
        tensor.permute(map(order.index, sorted(order))) if order else tensor
    )
    if is_parameter:
        return torch.nn.Parameter(restored, requires_grad)
    return restored.requires_grad_() if requires_grad else restored
