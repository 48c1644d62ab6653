import contextlib
import subprocess

import pytest

pytest.register_assert_rewrite("rig")

from rig import BRIDGE, Loopback, Namespaces, Rig  # noqa: E402


@pytest.fixture
def network(request):
    """Loopback, unless a test is parametrised, indirectly, with "namespaces"."""
    with contextlib.ExitStack() as stack:
        try:
            wanted = getattr(request, "param", "loopback")
            made = Loopback() if wanted == "loopback" else Namespaces(stack)
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"cannot make network namespaces here: {error}")
        yield made


@pytest.fixture
def rig(runtime_dir, environment, network):
    if not BRIDGE.exists():
        pytest.skip("this build has no bridge, which needs UCX and libsodium")
    with contextlib.closing(Rig(runtime_dir, environment, network)) as made:
        yield made


@pytest.fixture
def a(rig):
    return rig.host(0)


@pytest.fixture
def b(rig):
    return rig.host(1)
