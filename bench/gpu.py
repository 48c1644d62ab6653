"""Strided copies within cuda:0, through the daemon, beside a plain copy, PyTorch and CuPy.

Every contender copies between the same addresses, and is timed from the host until its copy has
finished. Exits with status 1 if a target is missed.
"""

import argparse
import ctypes
import importlib
import importlib.util
import math
import os
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorpier as tp
from gpu_cases import RANDOM_MEDIAN, Case, named_cases, random_cases
from python import BUILD_DIR, own_daemon

MIB = 1 << 20
PERIOD = 1_000_003  # of the source's bytes; a prime, so that no stride is a multiple
CHECKED_ELEMENTS = 50_000
CALLS_PER_BURST = 3
OURS = "tensorpier"


@dataclass(frozen=True)
class Library:
    """An array library, with the source's and the destination's memory as its arrays of bytes."""

    name: str
    src: Any
    dst: Any
    copy: Callable[[Any, Any], object]  # returns once it has finished
    dtype: Callable[[str], Any] = str
    permute: str = "permute"
    reverses: bool = True

    def array(self, memory: Any, dtype: str, shape: tuple[int, ...]) -> Any:
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        return memory[:size].view(self.dtype(dtype)).reshape(shape)

    def operands(self, case: Case) -> tuple[Any, Any]:
        sliced = self.array(self.src, case.dtype, case.shape)[case.index]
        view = getattr(sliced, self.permute)(*case.axes)
        return self.array(self.dst, case.to or case.dtype, tuple(view.shape)), view

    def can_view(self, case: Case) -> bool:
        return self.reverses or all((part.step or 1) > 0 for part in case.index)


def pytorch(src: tp.Tensor, dst: tp.Tensor) -> Library:
    torch = importlib.import_module("torch")

    def copy(to: Any, view: Any) -> None:
        to.copy_(view)
        if to.is_cuda:
            torch.cuda.synchronize()

    def dtype(name: str) -> Any:
        return getattr(torch, name)

    return Library("PyTorch", src.torch(), dst.torch(), copy, dtype, reverses=False)


def like_numpy(module: Any, src: tp.Tensor, dst: tp.Tensor, wait: Callable[[], object]) -> Library:
    def copy(to: Any, view: Any) -> None:
        module.copyto(to, view)
        wait()

    arrays = module.from_dlpack(src), module.from_dlpack(dst)
    return Library(module.__name__, *arrays, copy, permute="transpose")


def peers_on_gpu(src: tp.Tensor, dst: tp.Tensor) -> list[Library]:
    cupy = importlib.import_module("cupy")
    return [pytorch(src, dst), like_numpy(cupy, src, dst, cupy.cuda.Device().synchronize)]


def stand_in_peers(src: tp.Tensor, dst: tp.Tensor) -> list[Library]:
    """No framework runs on the simulator, so a rehearsal gives the peers' code host memory."""
    on_host = src.to("cpu"), dst.to("cpu")
    peers = [like_numpy(np, *on_host, wait=lambda: None)]
    return peers + ([pytorch(*on_host)] if importlib.util.find_spec("torch") else [])


def check(ours: Library, pattern: Any, case: Case) -> None:
    """Compares a sample of what the copy writes with the pattern that fills its source."""
    dst, view = ours.operands(case)
    ours.copy(ours.dst, np.zeros((), "uint8"))
    ours.copy(dst, view)

    width = np.dtype(case.dtype).itemsize
    index = np.random.default_rng(0).integers(view.shape, size=(CHECKED_ELEMENTS, view.ndim))
    offsets = view.byte_offset - ours.src.byte_offset + index @ np.array(view.strides) * width
    expected = pattern[(offsets[:, None] + np.arange(width)) % PERIOD].view(case.dtype)
    actual = dst.to("cpu").numpy()[tuple(index.T)]
    if actual.tobytes() != expected.astype(dst.dtype).tobytes():
        sys.exit(f"{case}: the copy is wrong")


def race(libraries: list[Library], case: Case, bursts: int) -> tuple[float, dict[str, float]]:
    """Gives the best plain copy's bytes a second, and each library's speed as a fraction of it."""
    size = libraries[0].operands(case)[0].nbytes
    calls = {}
    for library in libraries:
        calls[library.name, "plain"] = library.copy, (library.dst[:size], library.src[:size])
        if library.can_view(case):
            calls[library.name, "strided"] = library.copy, library.operands(case)

    times: dict[tuple[str, str], list[float]] = {key: [] for key in calls}
    for _ in range(bursts):
        for key, (copy, operands) in calls.items():
            # Untimed, since the GPU may first have to change to this process's context.
            copy(*operands)
            for _ in range(CALLS_PER_BURST):
                start = time.perf_counter()
                copy(*operands)
                times[key].append(time.perf_counter() - start)

    seconds = {key: statistics.median(taken) for key, taken in times.items()}
    plain = min(seconds[library.name, "plain"] for library in libraries)
    speeds = {name: plain / taken for (name, kind), taken in seconds.items() if kind == "strided"}
    return size / plain, speeds


def misses(case: Case, speeds: dict[str, float]) -> list[str]:
    missed = [f"behind {name}" for name, speed in speeds.items() if speed > speeds[OURS]]
    if case.target and speeds[OURS] < case.target:
        missed.append(f"under {case.target:.0%}")
    return missed


def libraries_for(pier: tp.Pier, pattern: Any, room: int, rehearse: bool) -> list[Library]:
    """Ours comes first."""
    periods = pier.empty((room // PERIOD + 1, PERIOD), "uint8", device="cuda:0")
    periods[...] = pattern
    src, dst = periods.reshape(-1), pier.empty(room, "uint8", device="cuda:0")
    peers = stand_in_peers(src, dst) if rehearse else peers_on_gpu(src, dst)
    return [Library(OURS, src, dst, pier.copy), *peers]


def run(pier: tp.Pier, options: argparse.Namespace, report: Callable[[str], object]) -> bool:
    deadline = time.monotonic() + options.seconds
    named = list(named_cases(options.mib * MIB))
    permutations = list(random_cases(options.mib * MIB, options.seed, options.random))
    room = max(case.source_bytes for case in named + permutations)
    pattern = np.random.default_rng(options.seed).integers(256, size=PERIOD, dtype="uint8")
    libraries = libraries_for(pier, pattern, room, options.rehearse)
    names = [library.name for library in libraries]

    def row(title: object, *cells: str) -> str:
        return f"{title!s:<52}" + "".join(f"{cell:>12}" for cell in cells)

    met = True
    ours = []
    report(row("Against a device-to-device copy", "its GB/s", *names))
    for case in named + permutations:
        if time.monotonic() > deadline and len(ours) > len(named):
            break
        check(libraries[0], pattern, case)
        plain, speeds = race(libraries, case, bursts=1 if options.rehearse else 7)
        cells = [f"{speeds[name]:.0%}" if name in speeds else "-" for name in names]
        missed = ", ".join(misses(case, speeds))
        report(row(case, f"{plain / 1e9:.0f}", *cells) + (missed and f"  MISSED: {missed}"))
        met &= not missed
        ours.append(speeds[OURS])

    median = statistics.median(ours[len(named) :])
    verdict = "met" if median >= RANDOM_MEDIAN else "MISSED"
    count = len(ours) - len(named)
    report(f"{count} random permutations: median {median:.0%}; {verdict}: {RANDOM_MEDIAN:.0%}")
    return met and median >= RANDOM_MEDIAN


def use_simulator() -> None:
    directory = BUILD_DIR / "tests/sim/driver"
    ctypes.CDLL(str(directory / "libcuda.so.1"))
    os.environ["LD_LIBRARY_PATH"] = str(directory)


def main() -> int:
    parser = argparse.ArgumentParser(prog="./dev bench gpu", description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="on the simulator, scaled down")
    parser.add_argument("--mib", type=int, default=1024, help="that each copy writes, at least")
    parser.add_argument("--random", type=int, default=100, help="how many random permutations")
    parser.add_argument("--seconds", type=float, default=math.inf, help="to stop permuting after")
    parser.add_argument("--seed", type=int, default=1)
    if parser.parse_args().rehearse:
        parser.set_defaults(mib=1, random=25)
        use_simulator()
    options = parser.parse_args()
    if options.mib < 1 or options.random < 1:
        parser.error("--mib and --random must be at least 1")

    with own_daemon() as pier:
        if "cuda:0" not in pier.devices():
            sys.exit("There is no GPU. With --rehearse, this runs on the simulator.")
        if options.rehearse:
            lines: list[str] = []
            run(pier, options, lines.append)
            print(f"Rehearsed {len(lines) - 2} copies on the simulator, which gives no figures.")
            return 0
        print("cuda:0 is", importlib.import_module("torch").cuda.get_device_name(0))
        return 0 if run(pier, options, print) else 1


if __name__ == "__main__":
    sys.exit(main())
