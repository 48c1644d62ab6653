"""The Python package against what it stands in for. Exits with status 1 if a target is missed."""

import contextlib
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path

BUILD_DIR = Path(os.environ.get("TPIER_BUILD_DIR", Path(__file__).parents[1] / "build"))
sys.path.insert(0, str(BUILD_DIR / "client/python"))

import numpy as np  # noqa: E402
import tensorpier as tp  # noqa: E402

BURSTS = 101
TARGET_RATIO = 2


@contextlib.contextmanager
def own_daemon(*options: str) -> Iterator[tp.Pier]:
    with tempfile.TemporaryDirectory(prefix="tpier-bench-") as directory:
        socket = Path(directory, "socket")
        command = [str(BUILD_DIR / "daemon/tpierd"), "--socket", str(socket), *options]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as daemon:
            try:
                yield connect_once_ready(socket)
            finally:
                daemon.terminate()


def connect_once_ready(socket: Path) -> tp.Pier:
    for _ in range(500):
        with contextlib.suppress(tp.Disconnected):
            return tp.connect(socket)
        time.sleep(0.01)
    return tp.connect(socket)


def echo(pipe: Connection) -> None:
    while True:
        pipe.send(pipe.recv())


@contextlib.contextmanager
def echoing_pipe() -> Iterator[tuple[Connection, int]]:
    """Gives the pipe, and the process at its other end."""
    near, far = multiprocessing.Pipe()
    echoer = multiprocessing.get_context("fork").Process(target=echo, args=[far])
    echoer.start()
    assert echoer.pid is not None
    try:
        yield near, echoer.pid
    finally:
        echoer.terminate()


def race(title: str, ours: str, theirs: str, calls_per_burst: int, **names: object) -> bool:
    """Times two statements in alternating bursts, and reports on their medians."""
    timers = [timeit.Timer(statement, globals=names) for statement in (ours, theirs)]
    bursts = [[timer.timeit(calls_per_burst) for timer in timers] for _ in range(1 + BURSTS)]

    # The first burst only warms up.
    medians = [statistics.median(side) / calls_per_burst for side in zip(*bursts[1:], strict=True)]
    ratio = medians[0] / medians[1]
    met = ratio <= TARGET_RATIO
    print(title)
    for statement, median in zip((ours, theirs), medians, strict=True):
        print(f"  {statement:<32}{median * 1e6:8.3f} µs")
    print(f"  {'met' if met else 'MISSED'}: within {TARGET_RATIO}x, at {ratio:.2f}x")
    return met


def race_locally(pier: tp.Pier) -> list[bool]:
    array = np.zeros((64, 3, 224, 224), "float32")
    names = {"np": np, "array": array, "tensor": pier.tensor(array)}
    return [
        race("Export", "np.from_dlpack(tensor)", "np.from_dlpack(array)", 5000, **names),
        race("Slice one axis", "tensor[8:16]", "array[8:16]", 5000, **names),
        race("Slice three axes", "tensor[1, :, ::2]", "array[1, :, ::2]", 5000, **names),
    ]


def race_gets(pier: tp.Pier) -> list[bool]:
    """A round trip's cost depends on whether it changes CPU, so both sides are placed alike."""
    pier.put("key", pier.zeros(1 << 20))
    cpus = sorted(os.sched_getaffinity(0))
    verdicts = []
    with echoing_pipe() as (pipe, echoer):
        os.sched_setaffinity(0, cpus[:1])
        for title, cpu in zip(("Get, on one CPU", "Get, across CPUs"), cpus, strict=False):
            for server in (echoer, pier.stats()["pid"]):
                os.sched_setaffinity(server, [cpu])
            statements = "pier.get('key')", "pipe.send('key'); pipe.recv()"
            verdicts.append(race(title, *statements, 100, pier=pier, pipe=pipe))
    return verdicts


def main() -> int:
    with own_daemon() as pier:
        return 0 if all(race_locally(pier) + race_gets(pier)) else 1


if __name__ == "__main__":
    sys.exit(main())
