"""A tensor on cuda:0 going back and forth between two processes, beside torch.multiprocessing.

A latency is half of the median round trip. Exits with status 1 if the target is missed.
"""

import argparse
import importlib
import importlib.util
import itertools
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import tensorpier as tp
from python import own_daemon

from gpu import use_simulator

SIZES = {"4 KiB": 1 << 10, "1 MiB": 1 << 18, "64 MiB": 1 << 24}  # in float32 elements
BURSTS = 7
BURST_S = 0.03
PATIENCE_S = 60
TARGET_RATIO = 10
OURS, THEIRS = "tensorpier, as torch tensors", "torch.multiprocessing, default"


@dataclass(frozen=True)
class Link:
    """One process's end. `obtain` gives a tensor, and what to pass to `send` for it."""

    obtain: Callable[[int], tuple[Any, Any]]
    send: Callable[[Any], object]
    recv: Callable[[], Any]


def channel_link(pier: tp.Pier, side: int, device: str, as_torch: bool) -> Link:
    sender = pier.sender(f"{as_torch}/{side}")
    receiver = pier.receiver(f"{as_torch}/{1 - side}")
    view = tp.Tensor.torch if as_torch else lambda tensor: tensor

    def obtain(elements: int) -> tuple[Any, Any]:
        reserved = sender.reserve(elements, "float32", device=device)
        return view(reserved), reserved

    return Link(obtain, sender.send, lambda: view(receiver.recv(PATIENCE_S)))


def default_link(queues: list[Any], side: int, device: str) -> Link:
    """Fresh tensors, from PyTorch's caching allocator, through a Queue."""
    torch = importlib.import_module("torch")

    def obtain(elements: int) -> tuple[Any, Any]:
        tensor = torch.empty(elements, device=device)
        return tensor, tensor

    return Link(obtain, queues[side].put, lambda: queues[1 - side].get(timeout=PATIENCE_S))


def tuned_link(queues: list[Any], side: int, device: str) -> Link:
    """Reused tensors, through a SimpleQueue. Keeping the last one keeps its IPC handle open."""
    torch = importlib.import_module("torch")
    buffers = {elements: torch.empty(elements, device=device) for elements in SIZES.values()}
    kept = [None]

    def recv() -> Any:
        kept[0] = queues[1 - side].get()
        return kept[0]

    return Link(lambda elements: (buffers[elements],) * 2, queues[side].put, recv)


def open_links(socket: str, queues: list[Any], side: int, rehearse: bool) -> dict[str, Link]:
    pier = tp.connect(socket)
    links = {"tensorpier": channel_link(pier, side, "cuda:0", as_torch=False)}
    if rehearse and not importlib.util.find_spec("torch"):
        return links

    importlib.import_module("torch.multiprocessing")  # teaches the queues to share tensors
    device = "cpu" if rehearse else "cuda:0"  # PyTorch cannot run on the simulator
    return links | {
        OURS: channel_link(pier, side, device, as_torch=True),
        THEIRS: default_link(queues[:2], side, device),
        "torch.multiprocessing, tuned": tuned_link(queues[2:], side, device),
    }


@dataclass(frozen=True)
class Burst:
    contender: str
    elements: int
    touches: bool  # each side writes one element, and reads the other's
    numbers: range

    def give(self, link: Link, number: int) -> None:
        tensor, record = link.obtain(self.elements)
        if self.touches:
            tensor[-1:] = number
        link.send(record)

    def take(self, link: Link, number: int) -> None:
        tensor = link.recv()
        if len(tensor) != self.elements or (self.touches and float(tensor[-1]) != number):
            sys.exit(f"{self.contender} delivered the wrong tensor")


def echo(orders: Connection, socket: str, queues: list[Any], rehearse: bool) -> None:
    if rehearse:
        use_simulator()
    links = open_links(socket, queues, 1, rehearse)
    while True:
        burst = orders.recv()
        for number in burst.numbers:
            burst.take(links[burst.contender], number)
            burst.give(links[burst.contender], -number)


def latencies(
    links: dict[str, Link], orders: Connection, elements: int, touches: bool, bursts: int
) -> dict[str, float]:
    """Contenders take turns. The first burst only warms up, and sets the length of the others."""
    times: dict[str, list[float]] = {name: [] for name in links}
    rounds = dict.fromkeys(links, 5)
    for turn, name in itertools.product(range(1 + bursts), links):
        burst = Burst(name, elements, touches, range(turn + 1, turn + 1 + rounds[name]))
        orders.send(burst)
        for number in burst.numbers:
            start = time.perf_counter()
            burst.give(links[name], number)
            burst.take(links[name], -number)
            times[name].append(time.perf_counter() - start)
        if not turn:
            rounds[name] = max(3, round(BURST_S / min(times[name])))
            times[name].clear()
    return {name: statistics.median(taken) / 2 for name, taken in times.items()}


def print_table(title: str, columns: list[dict[str, float]]) -> None:
    print(f"{title:<44}" + "".join(f"{size:>10}" for size in SIZES))
    for name in columns[0]:
        print(f"  {name:<42}" + "".join(f"{column[name] * 1e6:10.1f}" for column in columns))


def measure(links: dict[str, Link], orders: Connection) -> bool:
    print("cuda:0 is", importlib.import_module("torch").cuda.get_device_name(0))
    passed = [latencies(links, orders, size, False, BURSTS) for size in SIZES.values()]
    print_table("One way, µs", passed)
    ratio = min(column[THEIRS] / column[OURS] for column in passed)
    met = ratio >= TARGET_RATIO
    print(f"{'met' if met else 'MISSED'}: {TARGET_RATIO}x the default, at {ratio:.1f}x or more")

    # The GPU must then switch between the two processes, whatever carries the record.
    touched = [latencies(links, orders, size, True, BURSTS) for size in SIZES.values()]
    print_table("With a write and a read on the GPU, µs", touched)
    return met


def main() -> int:
    parser = argparse.ArgumentParser(prog="./dev bench gpu-records", description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="on the simulator, scaled down")
    rehearse = parser.parse_args().rehearse
    if rehearse:
        use_simulator()

    context = multiprocessing.get_context("spawn")
    queues = [context.Queue(), context.Queue(), context.SimpleQueue(), context.SimpleQueue()]
    orders, far_end = context.Pipe()
    with own_daemon() as pier:
        if "cuda:0" not in pier.devices():
            sys.exit("There is no GPU. With --rehearse, this runs on the simulator.")
        arguments = far_end, pier.socket, queues, rehearse
        echoer = context.Process(target=echo, args=arguments, daemon=True)
        echoer.start()
        try:
            links = open_links(pier.socket, queues, 0, rehearse)
            if not rehearse:
                return 0 if measure(links, orders) else 1
            for touches in (False, True):
                latencies(links, orders, SIZES["4 KiB"], touches, bursts=1)
        finally:
            echoer.kill()
    print(f"Rehearsed {len(links)} of 4 contenders on the simulator, which gives no figures.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
