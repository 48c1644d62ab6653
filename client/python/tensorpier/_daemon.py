"""Opening connections, and finding the daemon that came with this package."""

import os
import sys
from pathlib import Path

from tensorpier import _core
from tensorpier._capture import watch_frameworks
from tensorpier._errors import Disconnected


def open_connection(
    socket: bytes | None, name: str | None, namespace: str | None, start: bool
) -> _core.Connection:
    watch_frameworks()
    if name is None:
        script = os.path.basename(sys.argv[0]) if sys.argv else ""
        name = script.encode(errors="replace").decode() if script[:1] not in ("", "-") else None
    try:
        return _core.Connection(socket, name, namespace, None, False)
    except Disconnected:
        if not start or socket is not None or os.environ.get("TPIER_SOCKET"):
            raise
    return _core.Connection(None, name, namespace, _bundled_daemon(), True)


def _bundled_daemon() -> bytes | None:
    """None leaves the search to libtpier, which honours TPIER_DAEMON."""
    if os.environ.get("TPIER_DAEMON"):
        return None

    import importlib.metadata  # slow, and seldom needed

    # `pip install --target` moves the programs after it has recorded where they are.
    site = Path(__file__).parents[1]
    candidates = [site / "bin/tpierd"]
    for package in importlib.metadata.distributions(name="tensorpier", path=[str(site)]):
        candidates += [site / file for file in package.files or () if file.name == "tpierd"]
    return next((os.fsencode(path.resolve()) for path in candidates if path.is_file()), None)
