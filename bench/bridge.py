"""64 MiB tensors through two bridges, beside ucx_perftest and Gloo, all on TCP over loopback.

It runs in a network namespace of its own, since ucx_perftest listens on every address. Exits with
status 1 if a target is missed.
"""

import contextlib
import multiprocessing
import os
import secrets
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from python import BUILD_DIR, own_daemon, tp

SIZE = 64 << 20
WARM_UP, COUNT = 6, 24
ROUNDS = 5
TARGET = 0.8
PATIENCE_S = 60
PERFTEST_PORT, BRIDGE_PORT, GLOO_PORT = 7001, 7002, 7003
TRANSPORT = {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo", "GLOO_SOCKET_IFNAME": "lo"}

Contender = Callable[[], float]  # gives bytes per second


def rate_of(move_one: Callable[[], object]) -> float:
    for _ in range(WARM_UP):
        move_one()
    start = time.perf_counter()
    for _ in range(COUNT):
        move_one()
    return COUNT * SIZE / (time.perf_counter() - start)


@contextlib.contextmanager
def running(*command: object) -> Iterator[None]:
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL) as process:
        try:
            yield
        finally:
            process.terminate()


def await_listener(port: int) -> None:
    deadline = time.monotonic() + PATIENCE_S
    while not subprocess.check_output(["ss", "-Hltn", f"sport = :{port}"]):
        if time.monotonic() > deadline:
            raise TimeoutError(f"nothing listens on port {port}")
        time.sleep(0.01)


def perftest() -> float:
    command = ["ucx_perftest", "-p", str(PERFTEST_PORT)]
    test = f"127.0.0.1 -t tag_bw -s {SIZE} -w {WARM_UP} -n {COUNT} -f -v".split()
    with running(*command):
        await_listener(PERFTEST_PORT)
        report = subprocess.check_output(command + test, text=True, timeout=PATIENCE_S)
    overall_mib_per_s = report.splitlines()[-1].split(",")[5]
    return float(overall_mib_per_s) * (1 << 20)


def gloo_rank(rank: int) -> float:
    """Both ranks start alike, and the receiver's result is the one that counts."""
    import torch
    import torch.distributed as dist

    if not dist.is_initialized():
        dist.init_process_group("gloo", f"tcp://127.0.0.1:{GLOO_PORT}", rank=rank, world_size=2)
    tensor = torch.ones(SIZE, dtype=torch.uint8)
    return rate_of(lambda: dist.recv(tensor, 0) if rank else dist.send(tensor, 1))


def start_gloo(stack: contextlib.ExitStack) -> Contender:
    ranks = [stack.enter_context(multiprocessing.get_context("spawn").Pool(1)) for _ in range(2)]

    def measure() -> float:
        results = [pool.apply_async(gloo_rank, (rank,)) for rank, pool in enumerate(ranks)]
        return [result.get(PATIENCE_S) for result in results][1]

    return measure


def start_bridges(stack: contextlib.ExitStack) -> dict[str, Contender]:
    here, there = stack.enter_context(own_daemon()), stack.enter_context(own_daemon())
    token = Path(stack.enter_context(tempfile.TemporaryDirectory()), "token")
    token.touch(0o600)
    token.write_text(secrets.token_hex())

    def start(pier: tp.Pier, words: str) -> None:
        program = BUILD_DIR / "client/bridge/tpier-bridge"
        stack.enter_context(
            running(program, "--socket", pier.socket, "--token-file", token, *words.split())
        )

    start(there, f"serve --listen 127.0.0.1:{BRIDGE_PORT}")
    await_listener(BRIDGE_PORT)
    start(here, f"connect 127.0.0.1:{BRIDGE_PORT} --push-keys key --push-channel stream")
    tensor = here.zeros((SIZE,), "uint8")
    tx = stack.enter_context(here.sender("stream", capacity=2))
    rx = stack.enter_context(there.receiver("stream"))
    version = 0

    def mirror_one() -> None:
        nonlocal version
        here.put("key", tensor)
        version = there.get_record("key", version, timeout=PATIENCE_S).version

    def send_all() -> None:
        for _ in range(WARM_UP + COUNT):
            tx.send(tx.reserve((SIZE,), "uint8"), PATIENCE_S)

    def forward() -> float:
        with ThreadPoolExecutor(1) as pool:
            sending = pool.submit(send_all)
            rate = rate_of(lambda: rx.recv(PATIENCE_S))
            sending.result()
        return rate

    return {"bridge, key": lambda: rate_of(mirror_one), "bridge, channel": forward}


def compare() -> bool:
    with contextlib.ExitStack() as stack:
        ours = start_bridges(stack)
        contenders = {"ucx_perftest": perftest, "Gloo": start_gloo(stack)} | ours
        rounds = [{name: run() for name, run in contenders.items()} for _ in range(ROUNDS)]

    rates = {name: statistics.median(taken[name] for taken in rounds) for name in contenders}
    is_met = True
    for name, rate in rates.items():
        line = f"{name:16} {rate / 1e9:5.2f} GB/s"
        if name in ours:
            of_ucx, of_gloo = rate / rates["ucx_perftest"], rate / rates["Gloo"]
            meets = of_ucx >= TARGET and of_gloo > 1
            is_met &= meets
            line += f"  {of_ucx:.0%} of ucx_perftest (target {TARGET:.0%}), {of_gloo:.2f} times"
            line += f" Gloo (target over 1): {'met' if meets else 'MISSED'}"
        print(line)
    return is_met


def main() -> int:
    if sys.argv[1:] != ["--inside"]:
        as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
        command = ["unshare", *as_root, "--net", sys.executable, __file__, "--inside"]
        return subprocess.call(command, env=os.environ | TRANSPORT)
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    return 0 if compare() else 1


if __name__ == "__main__":
    sys.exit(main())
