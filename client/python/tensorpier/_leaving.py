"""Closes the senders that a program leaves open, so that receivers learn how it really ended."""

import atexit
import multiprocessing
import multiprocessing.util
import os
import sys
import threading
import traceback
import weakref
from typing import Protocol


class _Closable(Protocol):
    def close(self, error: BaseException | str | None = None) -> None: ...


# Each with the id of its connection. Threads may change a plain dict while another copies it.
_senders: dict[weakref.ref[_Closable], int] = {}
_watched_processes: set[int] = set()


def watch(sender: _Closable, connection: object) -> None:
    _senders[weakref.ref(sender, _senders.pop)] = id(connection)

    # The children of multiprocessing skip atexit.
    if multiprocessing.parent_process() and os.getpid() not in _watched_processes:
        _watched_processes.add(os.getpid())
        multiprocessing.util.Finalize(None, _at_exit, exitpriority=0)


def close_senders(error: BaseException | None, connection: object = None) -> None:
    for reference, owner in _senders.copy().items():
        if (sender := reference()) and (connection is None or owner == id(connection)):
            sender.close(error)


def failure(error: BaseException | None) -> BaseException | None:
    """The exception that ended a block or a program, unless it only says that all went well."""
    return None if isinstance(error, SystemExit) and error.code in (None, 0) else error


def cause_of(error: BaseException | str) -> str:
    if isinstance(error, BaseException):
        error = "".join(traceback.format_exception_only(error)).strip()
    return str(error).encode(errors="backslashreplace").decode().replace("\0", "\\x00")


@atexit.register
def _at_exit() -> None:
    uncaught = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    error = failure(sys.exception() or uncaught)
    others = [
        thread for thread in threading.enumerate() if thread is not threading.current_thread()
    ]

    # Another thread may still be sending. Unless this is a failure, its stream is its own to end.
    if not others or (error and all(thread.daemon for thread in others)):
        close_senders(error)
