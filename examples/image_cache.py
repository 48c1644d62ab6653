"""A front end keeps decoded images under their hashes, and four workers read them in place.

tpierd --socket /tmp/cache --host-limit 128M &
TPIER_SOCKET=/tmp/cache python examples/image_cache.py
"""

import contextlib
import hashlib
import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tensorpier as tp
from numpy.typing import NDArray

ATTEMPTS = 3
LOCKS = [threading.Lock() for _ in range(64)]  # so that threads do not each decode one new image


def decode(upload: bytes) -> NDArray[np.uint8]:
    """Stands in for a decoder: about 9 MB, of a shape and a value that depend on the upload."""
    return np.full((1500 + upload[0], 1900 - upload[0], 3), upload[0], np.uint8)


def cached(pier: tp.Pier, upload: bytes) -> tp.Tensor:
    """A held image is never evicted. If such images fill the store, this raises MemoryError."""
    key = f"images/{hashlib.sha256(upload).hexdigest()}"
    image: tp.Tensor
    with LOCKS[hash(key) % len(LOCKS)]:
        try:
            image = pier.get(key)
        except KeyError:
            image = pier.setdefault(key, decode(upload), evictable=True)
    return image


def infer(pier: tp.Pier, workers: tp.Sender, upload: bytes) -> float:
    image = cached(pier, upload)
    for _ in range(ATTEMPTS - 1):
        with contextlib.suppress(tp.PeerDied):  # another worker will take it
            return float(workers.request(image))
    return float(workers.request(image))


def work() -> None:
    with tp.connect() as pier, pier.receiver("inference", expect_senders=None) as requests:
        while True:
            request = requests.recv_record()
            request.reply(float(request.value.numpy()[::16, ::16].mean()))
            del request  # or its image would stay in use while this worker waits


def main() -> None:
    for _ in range(4):
        multiprocessing.Process(target=work, daemon=True).start()
    uploads = [bytes([n]) for n in np.random.default_rng(0).zipf(1.5, 200) % 256]
    with tp.connect() as pier, pier.sender("inference") as workers, ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda upload: infer(pier, workers, upload), uploads))
        print(f"{len(results)} results, of mean {np.mean(results):.2f}")
        print(f"{len(pier.keys('images/'))} images cached, {pier.stats()['keys_evicted']} evicted")


if __name__ == "__main__":
    main()
