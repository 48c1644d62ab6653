"""Bringing a value's leaves into the daemon's memory, for a put or a reply."""

from typing import Any

from tensorpier import _core
from tensorpier._errors import Error, ExportError
from tensorpier._inputs import source_view
from tensorpier._streams import NO_WAIT
from tensorpier._tensor import Tensor, is_on
from tensorpier._values import blame


def place(
    connection: _core.Connection,
    leaves: dict[str, Any],
    copy: bool | None,
    device: str | None,
    stream: int,
) -> tuple[dict[str, _core.View], int]:
    """Gives each leaf as a view of the daemon's memory, and the stream that is left to wait for.

    Tied leaves get the same view.
    """
    placed: dict[str, _core.View] = {}
    all_copied = bool(leaves)

    # Each source is kept, so that no other can turn up at its address.
    copies: dict[object, tuple[_core.View, Tensor]] = {}
    for name, leaf in leaves.items():
        try:
            view = source_view(leaf, stream)
            if copy or not connection.shares(view) or not is_on(view, device):
                if copy is not None and not copy and view.nbytes:
                    raise ExportError(
                        "copy=False, but it is not in the daemon's memory on that device"
                    )
                # Asking for a GPU tensor's address would map it, so those go by the object.
                where = id(view) if view._shared and not view._on_host else view.data_ptr
                identity = (where, view.dtype, view.shape, view.strides)
                if identity not in copies:
                    copies[identity] = (
                        view,
                        connection.clone(view, device, None, None, None, stream),
                    )
                view = copies[identity][1]
            else:
                all_copied = False
        except Error as error:
            blame(error, name)
            raise
        placed[name] = view
    # Each copy has waited, and nothing is queued on new memory.
    return placed, NO_WAIT if all_copied else stream
