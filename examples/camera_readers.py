"""Two readers of camera.c's frames: a slow detector of the newest, and a recorder of them all.

python examples/camera_readers.py detect & python examples/camera_readers.py record
"""

import argparse
import asyncio
from collections.abc import Awaitable, Callable

import tensorpier as tp

CAMERAS = [f"camera/{number}" for number in range(8)]
INFERENCE_S = 0.1


def report(frames: tp.Receiver, record: tp.ChannelRecord) -> None:
    pixels = record.value.numpy()
    print(
        f"{frames.channel} frame {record.sequence}: {len(pixels)} rows of values "
        f"{pixels.min()} to {pixels.max()}, after {record.dropped} dropped",
        flush=True,
    )


async def detect(pier: tp.Pier, camera: str) -> None:
    """With keep_last, it never holds a camera up. With no end expected, cameras may restart."""
    with pier.receiver(camera, "detector", keep_last=1, expect_senders=None) as frames:
        while True:
            newest = await frames.arecv_record()
            await asyncio.sleep(INFERENCE_S)
            report(frames, newest)


async def record(pier: tp.Pier, camera: str) -> None:
    with pier.receiver(camera, "recorder", expect_senders=None) as frames:
        while True:
            report(frames, await frames.arecv_record())


async def main(read: Callable[[tp.Pier, str], Awaitable[None]]) -> None:
    with tp.connect() as pier:
        await asyncio.gather(*(read(pier, camera) for camera in CAMERAS))


if __name__ == "__main__":
    roles = {"detect": detect, "record": record}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("role", choices=roles)
    asyncio.run(main(roles[parser.parse_args().role]))
