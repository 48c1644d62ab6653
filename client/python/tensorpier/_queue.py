"""`multiprocessing.Queue` on a channel.

Each holder has a copy of the channel's anchor, which passes to children as any descriptor does. So
the channel lasts exactly as long as some process could still use it.
"""

import contextlib
import multiprocessing.context
import multiprocessing.reduction
import os
import queue
import threading
import weakref
from typing import Any, Generic, NamedTuple, TypeVar

from tensorpier import _core
from tensorpier._channels import Receiver, Sender
from tensorpier._daemon import with_shared_connection
from tensorpier._errors import Closed, Timeout
from tensorpier._objects import pack, unpack

Item = TypeVar("Item")

_PREFIX = "tensorpier/queues/"
_MOST_ITEMS = 1 << 20  # a channel's greatest capacity


class _Place(NamedTuple):
    socket: str
    channel: str
    capacity: int


class _Ends:
    """One process's, each opened on first use. A channel takes only so many receivers."""

    def __init__(self, place: _Place) -> None:
        self.place = place
        self.lock = threading.Lock()
        self.sender: Sender | None = None
        self.receiver: Receiver | None = None

    def open_sender(self) -> Sender:
        socket, channel, capacity = self.place
        with self.lock:
            self.sender = self.sender or with_shared_connection(
                socket, lambda connection: Sender(connection, channel, capacity, None, None)
            )
            return self.sender

    def open_receiver(self) -> Receiver:
        socket, channel, _ = self.place
        with self.lock:
            self.receiver = self.receiver or with_shared_connection(
                socket, lambda it: Receiver(it, channel, "default", None, None, True, None)
            )
            return self.receiver


class Queue(Generic[Item]):
    """`multiprocessing.Queue`, whose arrays and tensors are copied once, into shared memory.

    `put` has taken its copy when it returns, and the item then outlives its producer.
    """

    def __init__(self, maxsize: int = 0, *, ctx: object = None) -> None:
        del ctx  # any start method will do
        capacity = _MOST_ITEMS if maxsize <= 0 else min(maxsize, _MOST_ITEMS)
        channel = f"{_PREFIX}{os.getpid()}-{os.urandom(8).hex()}"

        def create(connection: _core.Connection) -> None:
            self._hold(_Place(connection.socket, channel, capacity), connection.anchor(channel))

        with_shared_connection(os.environ.get("TPIER_SOCKET") or None, create)

    def _hold(self, place: _Place, anchor: int) -> None:
        self._anchor = anchor
        self._let_go = weakref.finalize(self, os.close, anchor)
        self._let_go.atexit = False
        self._ends = _Ends(place)
        _queues.add(self)

    def __getstate__(self) -> tuple[_Place, Any]:
        multiprocessing.context.assert_spawning(self)
        return self._open_ends().place, multiprocessing.reduction.DupFd(self._anchor)

    def __setstate__(self, state: tuple[_Place, Any]) -> None:
        anchor = state[1].detach()
        os.set_inheritable(anchor, False)
        self._hold(state[0], anchor)

    def _open_ends(self) -> _Ends:
        if not self._let_go.alive:
            raise Closed(f"Queue {self!r} is closed")
        return self._ends

    def _sender(self) -> Sender:
        ends = self._open_ends()
        return ends.sender or ends.open_sender()

    def put(self, obj: Item, block: bool = True, timeout: float | None = None) -> None:
        try:
            self._sender().send(pack(obj), _patience(block, timeout), copy=True)
        except Timeout:
            raise queue.Full from None

    def get(self, block: bool = True, timeout: float | None = None) -> Item:
        ends = self._open_ends()
        try:
            tensors = (ends.receiver or ends.open_receiver()).recv(_patience(block, timeout))
        except Timeout:
            raise queue.Empty from None
        item: Item = unpack(tensors)
        return item

    def put_nowait(self, obj: Item) -> None:
        self.put(obj, False)

    def get_nowait(self) -> Item:
        return self.get(False)

    def qsize(self) -> int:
        return self._sender().backlog()

    def empty(self) -> bool:
        return not self.qsize()

    def full(self) -> bool:
        return self.qsize() >= self._ends.place.capacity

    def close(self) -> None:
        """Gives up this process's hold on the queue. Items that it has got stay valid."""
        self._let_go()
        ends: tuple[Sender | Receiver | None, ...] = (self._ends.sender, self._ends.receiver)
        for end in filter(None, ends):
            with contextlib.suppress(Closed):
                end.close()
        self._ends = _Ends(self._ends.place)

    def join_thread(self) -> None:
        """There is no thread to wait for."""
        if self._let_go.alive:
            raise AssertionError(f"Queue {self!r} not closed")

    def cancel_join_thread(self) -> None:
        """There is no thread to wait for."""


def _patience(block: bool, timeout: float | None) -> float | None:
    if not block:
        return 0
    return None if timeout is None else max(timeout, 0)


def _forget_inherited_ends() -> None:
    for inherited in _queues:
        inherited._ends = _Ends(inherited._ends.place)


_queues: weakref.WeakSet[Queue[Any]] = weakref.WeakSet()
os.register_at_fork(after_in_child=_forget_inherited_ends)
