"""Twenty actors ask one server for actions. It answers in batches, with the newest weights.

python examples/policy_server.py
"""

import multiprocessing
import threading
import time
from collections.abc import Iterator

import numpy as np
import tensorpier as tp
from numpy.typing import NDArray

OBSERVATION = (16, 3, 72, 128)  # each actor steps 16 environments
FEATURES, ACTIONS = 36, 18


def policy(weights: NDArray[np.float32], observations: list[NDArray[np.uint8]]) -> NDArray[np.intp]:
    features = np.stack([each[..., ::24, ::32] for each in observations])
    actions: NDArray[np.intp] = (features.reshape(-1, 16, FEATURES) @ weights).argmax(-1)
    return actions


def serve() -> None:
    with tp.connect() as pier, pier.receiver("policy", expect_senders=None) as requests:
        weights = pier.get("policy/weights", timeout=None).numpy()

        def follow_learner() -> None:
            nonlocal weights
            for record in pier.watch("policy/weights"):
                weights = record.value.numpy()

        threading.Thread(target=follow_learner, daemon=True).start()
        while True:
            batch = requests.recv_many(32, window=0)  # whatever came during the last batch
            actions = policy(weights, [each.value.numpy() for each in batch])
            for request, its_actions in zip(batch, actions, strict=True):
                request.reply(its_actions)


def act(seed: int) -> Iterator[tuple[NDArray[np.uint8], NDArray[np.intp], float]]:
    """Yields each observation, the actions for it, and how many seconds the server took."""
    random = np.random.default_rng(seed)
    with tp.connect() as pier, pier.sender("policy", capacity=32) as server:
        while True:
            observation = server.reserve(OBSERVATION, "uint8")
            observation.numpy()[:] = random.integers(256, size=(16, 3, 72, 1), dtype=np.uint8)
            asked = time.perf_counter()
            actions = server.request(observation).numpy()
            yield observation.numpy(), actions, time.perf_counter() - asked


def run_actor(seed: int) -> None:
    for step, (_, actions, seconds) in enumerate(act(seed)):
        if step % 40 == 0:
            print(f"actor {seed}, step {step}: {actions[:4]} in {seconds * 1e6:.0f} µs")
        time.sleep(1 / 40)


def main() -> None:
    multiprocessing.Process(target=serve, daemon=True).start()
    for seed in range(20):
        multiprocessing.Process(target=run_actor, args=[seed], daemon=True).start()
    with tp.connect() as pier:
        for update in range(5):  # the learner
            weights = np.random.default_rng(update).standard_normal((FEATURES, ACTIONS), np.float32)
            pier.put("policy/weights", weights, ephemeral=True)
            time.sleep(1)


if __name__ == "__main__":
    main()
