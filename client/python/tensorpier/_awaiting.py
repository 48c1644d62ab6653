"""Waiting in asyncio. It is imported on first use, since asyncio takes long to."""

import asyncio
import contextlib
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from tensorpier import _core
from tensorpier._errors import Timeout
from tensorpier._names import FOREVER, nanoseconds

Result = TypeVar("Result")

# A sender's descriptor does not show that the store is full.
_PAUSE_S = 0.002

# A loop takes one reader for a descriptor, and several tasks may wait on one end.
_waiters: dict[tuple[asyncio.AbstractEventLoop, int], set[asyncio.Future[None]]] = {}


def _wake(waiters: set[asyncio.Future[None]]) -> None:
    for waiter in waiters:
        if not waiter.done():
            waiter.set_result(None)


async def _readable(fd: int, deadline: float | None) -> None:
    loop = asyncio.get_running_loop()
    waiter = loop.create_future()
    waiters = _waiters.setdefault((loop, fd), set())
    if not waiters:
        loop.add_reader(fd, _wake, waiters)
    waiters.add(waiter)
    timer = None if deadline is None else loop.call_at(deadline, _wake, {waiter})
    try:
        await waiter
    finally:
        if timer:
            timer.cancel()
        waiters.remove(waiter)
        if not waiters:
            del _waiters[loop, fd]
            loop.remove_reader(fd)


async def retry(
    attempt: Callable[[], Result],
    fileno: Callable[[], int],
    timeout: float | None,
    is_futile: Callable[[], bool] = bool,
) -> Result:
    """Repeats an attempt that does not wait. Nothing is awaited once one has succeeded.

    So a task that is cancelled has taken nothing, and sent nothing.
    """
    clock = asyncio.get_running_loop().time
    wait = nanoseconds(timeout, "timeout")
    deadline = None if wait == FOREVER else clock() + wait / 1e9

    # A stream that is always ready must not keep the loop from other tasks.
    await asyncio.sleep(0)
    while True:
        try:
            return attempt()
        except Timeout:
            if deadline is not None and clock() >= deadline:
                raise
        await (asyncio.sleep(_PAUSE_S) if is_futile() else _readable(fileno(), deadline))


async def on_a_thread(call: Callable[[], Result]) -> Result:
    """For a wait in the daemon. The default executor's few threads would all be taken by those."""
    loop = asyncio.get_running_loop()
    outcome: asyncio.Future[Result] = loop.create_future()
    cancelled = bytearray(1)

    def settle(setter: Callable[[Any], None], value: object) -> None:
        if not outcome.done():
            setter(value)

    def run() -> None:
        result: tuple[Callable[[Any], None], object]
        try:
            result = outcome.set_result, _core.call_cancellably(call, cancelled)
        except Exception as error:
            result = outcome.set_exception, error
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(settle, *result)

    threading.Thread(target=run, name="tensorpier-wait", daemon=True).start()
    try:
        return await outcome
    finally:
        cancelled[0] = True
