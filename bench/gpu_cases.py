"""The copies that bench/gpu.py measures: each packs a view of a row-major tensor."""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

ALL = slice(None)
BACKWARDS = slice(None, None, -1)
DTYPES = ["uint8", "float16", "float32", "float64", "complex128"]

# Fractions of the speed of a device-to-device copy.
ROWS = 0.9
TRANSPOSES = 0.8
BYTE_TRANSPOSES = 0.7
RANDOM_MEDIAN = 0.6


@dataclass(frozen=True)
class Case:
    """The view is sliced, then permuted. A case without a target must only keep up with peers."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    axes: tuple[int, ...]
    index: tuple[slice, ...] = ()
    to: str | None = None
    target: float | None = None

    @property
    def source_bytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    def __str__(self) -> str:
        return f"{'x'.join(map(str, self.shape))} {self.dtype} {self.name}"


def matrix(size: int, dtype: str, extra: int = 0) -> tuple[int, int]:
    """Nearly square, with sides that are multiples of 128 but for `extra`."""
    elements = size // np.dtype(dtype).itemsize
    columns = max(128, 1 << (elements.bit_length() - 1) // 2)
    return 128 * math.ceil(elements / columns / 128) + extra, columns + 3 * extra


def stack(size: int, dtype: str, *shape: int) -> tuple[int, ...]:
    return math.ceil(size / math.prod(shape) / np.dtype(dtype).itemsize), *shape


def named_cases(size: int) -> Iterator[Case]:
    """Each writes at least `size` bytes."""
    heads = stack(size, "float16", 64, 32, 128)
    yield Case("(0,2,1,3)", "float16", heads, (0, 2, 1, 3), target=ROWS)
    pitched = stack(size, "float32", 1024)[0], 1280
    yield Case("[:, 128:1152]", "float32", pitched, (0, 1), (ALL, slice(128, 1152)), target=ROWS)
    yield Case("[:, 1:1025]", "float32", pitched, (0, 1), (ALL, slice(1, 1025)))
    yield Case("[::-1]", "float32", matrix(size, "float32"), (0, 1), (BACKWARDS,), target=ROWS)

    for extra in (0, 1):
        for dtype in DTYPES:
            target = BYTE_TRANSPOSES if dtype == "uint8" else TRANSPOSES
            yield Case("transposed", dtype, matrix(size, dtype, extra), (1, 0), target=target)

    for dtype in DTYPES[:3]:
        yield Case("to NCHW", dtype, stack(size, dtype, 224, 224, 3), (0, 3, 1, 2))
        yield Case("to NHWC", dtype, stack(size, dtype, 3, 224, 224), (0, 2, 3, 1))
    yield Case("to NHWC", "float32", stack(size, "float32", 64, 56, 56), (0, 2, 3, 1))
    frames = stack(size, "uint8", 360, 640, 3)
    yield Case("[..., ::-1]", "uint8", frames, (0, 1, 2, 3), (ALL, ALL, ALL, BACKWARDS))
    yield Case("[:, ::-1]", "float32", matrix(size, "float32"), (0, 1), (ALL, BACKWARDS))
    every_other = ALL, slice(None, None, 2)
    yield Case("[:, ::2]", "float32", matrix(2 * size, "float32"), (0, 1), every_other)
    images = stack(size, "float32", 224, 224, 3)
    yield Case("to NCHW float32", "uint8", images, (0, 3, 1, 2), to="float32")


def random_shape(generator: random.Random, rank: int, elements: float, round_up: bool) -> list[int]:
    """Shares out the logarithm of the size, so that extents range from a few to most of it."""
    shares = sorted(generator.uniform(0.2, 1) for _ in range(rank))
    shape = []
    for axis, share in enumerate(shares):
        extent = max(2, math.ceil(elements ** (share / sum(shares[axis:]))))
        shape.append(1 << (extent - 1).bit_length() if round_up else extent)
        elements /= shape[-1]
    generator.shuffle(shape)
    return shape


def random_cases(size: int, seed: int, count: int) -> Iterator[Case]:
    """Every rank from 2 to 6 with every element size, in turn. A third have powers of two."""
    generator = random.Random(seed)
    for number in range(count):
        rank, dtype = 2 + number % 5, DTYPES[number // 5 % len(DTYPES)]
        shape = random_shape(generator, rank, size / np.dtype(dtype).itemsize, number % 3 == 0)
        axes = list(range(rank))
        while axes == sorted(axes):
            generator.shuffle(axes)
        yield Case(f"({','.join(map(str, axes))})", dtype, tuple(shape), tuple(axes))
