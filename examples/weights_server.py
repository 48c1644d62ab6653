"""Keeps half the columns of the newest weights from weights_trainer.py. It needs no PyTorch.

python examples/weights_server.py 0 & python examples/weights_server.py 1
"""

import sys
from collections.abc import Iterator

import tensorpier as tp


def columns(weight: tp.Tensor, half: int) -> tp.Tensor:
    width = weight.shape[1] // 2
    return weight[:, half * width : (half + 1) * width]


def follow(pier: tp.Pier, half: int) -> Iterator[tuple[int, list[tp.Tensor]]]:
    """Yields each step that it has loaded, and its shards, which stay at the same addresses."""
    shards: list[tp.Tensor] = []
    for record in pier.watch("weights"):
        views = [columns(weight, half) for weight in record.value.values()]
        shards = shards or [pier.empty(view.shape, view.dtype) for view in views]
        pier.copy_many(zip(shards, views, strict=True))
        step = int(record.meta["step"])
        del record, views  # so that this version can go as soon as the next is there
        yield step, shards


if __name__ == "__main__":
    for step, shards in follow(tp.connect(), half=int(sys.argv[1])):
        values = {shard[-1, -1].to(dtype="float32").item() for shard in shards}
        print(f"step {step}: the weights are {values}", flush=True)
