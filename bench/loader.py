"""tensorpier.torch.DataLoader against PyTorch's. Exits with status 1 if a target is missed."""

import argparse
import os
import statistics
import subprocess
import sys
import time
import warnings
from pathlib import Path
from typing import Any

from python import own_daemon  # which also puts the build's package on the path

# isort: split
import tensorpier as tp
import torch
from tensorpier.torch import DataLoader

WORKERS = 2
BATCH_SIZE = 64
IMAGE = torch.rand(3, 224, 224)
SMALL_TENSORS = {f"field{number}": torch.rand(8) for number in range(16)}

CRAMPED = [
    *("unshare", "--map-root-user", "--mount", "sh", "-c"),
    'mount -t tmpfs -o size=64m shm /dev/shm && ulimit -n 256 && exec "$@"',
    "sh",
]


def make_loader(kind: Any, sample: object, batches: int, batch_size: int = BATCH_SIZE) -> Any:
    dataset = [sample] * (batch_size * batches)
    return kind(
        dataset,
        batch_size,
        num_workers=WORKERS,
        persistent_workers=True,
        multiprocessing_context="fork",
    )


def epoch_rate(loader: Any) -> float:
    start = time.perf_counter()
    for _ in loader:
        pass
    return len(loader) / (time.perf_counter() - start)


def race(title: str, target: int, rounds: int, *dataset: Any) -> bool:
    """Times alternating epochs. The first starts the workers, and does not count."""
    loaders = [make_loader(kind, *dataset) for kind in (DataLoader, torch.utils.data.DataLoader)]
    rates = [[epoch_rate(loader) for loader in loaders] for _ in range(1 + rounds)]
    ours, theirs = (statistics.median(side) for side in zip(*rates[1:], strict=True))
    met = ours >= target * theirs
    print(f"{title}, {WORKERS} workers")
    print(f"  tensorpier {ours:10.1f} batches/s\n  PyTorch    {theirs:10.1f} batches/s")
    print(f"  {'met' if met else 'MISSED'}: at least {target}x, at {ours / theirs:.2f}x")
    return met


def footprint(pier: tp.Pier) -> tuple[float, float, int]:
    """The store's MiB, and the private MiB and descriptors of trainer, workers and daemon."""
    children = [child.pid for child in torch.multiprocessing.active_children()]
    stats = pier.stats()
    private = files = 0
    for pid in (os.getpid(), stats["pid"], *children):
        private += int(Path(f"/proc/{pid}/status").read_text().split("RssAnon:")[1].split()[0])
        files += len(os.listdir(f"/proc/{pid}/fd"))
    return stats["host_bytes_resident"] / 2**20, private / 2**10, files


def stays_flat(pier: tp.Pier, rounds: int) -> bool:
    loader = make_loader(DataLoader, IMAGE, 40)
    samples = []
    for _ in range(2 * rounds):
        epoch_rate(loader)
        samples.append(footprint(pier))

    # How many slots are ever in use at once depends on scheduling, so one more is no growth.
    allowances = {"store, MiB": 64, "private, MiB": 4, "descriptors": 2 * (WORKERS + 2)}
    met = True
    print(f"Peaks over {rounds * len(loader)} batches, and then over as many more")
    for (name, allowance), series in zip(
        allowances.items(), zip(*samples, strict=True), strict=True
    ):
        first, second = max(series[:rounds]), max(series[rounds:])
        print(f"  {name:<14}{first:8.0f}{second:8.0f}")
        met &= second <= first + allowance
    print(f"  {'met' if met else 'MISSED'}: flat")
    return met


def run_cramped(rounds: int) -> bool:
    print("The same images, with a 64 MB /dev/shm and 256 descriptors", flush=True)
    if subprocess.call([*CRAMPED, "true"]):
        print("  MISSED: this row needs user namespaces")
        return False
    return not subprocess.call([*CRAMPED, sys.executable, __file__, "--flat", f"--rounds={rounds}"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--flat", action="store_true", help="only check that memory stays flat")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", ".*fork")

    with own_daemon() as pier:
        os.environ["TPIER_SOCKET"] = pier.socket
        if options.flat:
            return 0 if stays_flat(pier, options.rounds) else 1
        verdicts = [
            race("64x3x224x224 float32", 4, options.rounds, IMAGE, 40),
            race("A dict of 16 small tensors", 10, options.rounds, SMALL_TENSORS, 150, 8),
        ]
    return 0 if all([*verdicts, run_cramped(options.rounds)]) else 1


if __name__ == "__main__":
    sys.exit(main())
