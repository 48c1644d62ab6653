"""Batches as records: collating one in a channel's memory, and sending it."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.data._utils.collate import default_collate_fn_map

from tensorpier import _objects
from tensorpier._channels import Sender
from tensorpier._errors import Unsupported

# A record is held as a whole. Smaller tensors travel by value, so that a trainer that collects
# labels does not keep their images too.
_LEAST_SHARED_BYTES = 64 << 10


def pack(batch: object) -> dict[str, Any]:
    return _objects.pack(batch, _LEAST_SHARED_BYTES)


def collate_into(sender: Sender, device: str) -> None:
    """Makes `default_collate` stack into reservations, whoever calls it in this process.

    PyTorch's own function would take a file in /dev/shm for each tensor.
    """
    original = default_collate_fn_map[torch.Tensor]
    if not getattr(original, "__module__", "").startswith("torch."):
        return  # the user has registered another

    def empty(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        if math.prod(shape) * dtype.itemsize >= _LEAST_SHARED_BYTES:
            try:
                return sender.reserve(shape, dtype, device).torch()
            except Unsupported:  # DLPack lacks the dtype
                pass
        return torch.empty(shape, dtype=dtype, device="cpu")

    def stack(samples: Sequence[torch.Tensor], **options: Any) -> torch.Tensor:
        first = samples[0]
        if first.is_nested or first.layout is not torch.strided:
            return original(samples, **options)  # which explains why not
        if not first.is_cpu or first.is_quantized:
            return torch.stack(samples)
        return torch.stack(samples, out=empty((len(samples), *first.shape), first.dtype))

    default_collate_fn_map[torch.Tensor] = stack
