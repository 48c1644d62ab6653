"""tensorpier for PyTorch: a drop-in `DataLoader`, and a module's weights under a key."""

from tensorpier.torch._loader import DataLoader
from tensorpier.torch._sharing import SharedLoader
from tensorpier.torch._weights import bind, publish, refresh

__all__ = ["DataLoader", "SharedLoader", "bind", "publish", "refresh"]

# Tracebacks and pickles then name these as users do.
for _name in __all__:
    globals()[_name].__module__ = __name__
