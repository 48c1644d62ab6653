"""Every test has its own runtime directory, so none can meet a daemon that it did not start."""

import contextlib
import os
import signal
import tempfile
from pathlib import Path

import pytest

pytest.register_assert_rewrite("harness")

from harness import BUILD_DIR, ON_REAL_GPU, Cli, Daemon  # noqa: E402

# A job in the background, or under nohup, ignores these, and so would every program under test.
for ignored in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
    if signal.getsignal(ignored) == signal.SIG_IGN:
        signal.signal(ignored, signal.default_int_handler)


@pytest.fixture
def runtime_dir():
    # pytest's own directories can be too long for a socket's address.
    with tempfile.TemporaryDirectory(prefix="tpier-") as directory:
        yield Path(directory)


@pytest.fixture(scope="session")
def simulator_dir():
    """Where the simulated libcuda is, or None if the tests are to do without it."""
    if ON_REAL_GPU:
        return None
    return next((path.parent for path in BUILD_DIR.glob("tests/sim/**/libcuda.so.1")), None)


@pytest.fixture
def environment(runtime_dir, simulator_dir):
    variables = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("TPIER_") or name.startswith(("TPIER_TEST_", "TPIER_BUILD_"))
    }
    variables["XDG_RUNTIME_DIR"] = str(runtime_dir)
    if simulator_dir:
        search_path = [str(simulator_dir), variables.get("LD_LIBRARY_PATH")]
        variables["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, search_path))
    return variables


@pytest.fixture
def gpu(simulator_dir):
    if not simulator_dir and not ON_REAL_GPU:
        pytest.skip("this build has no CUDA simulator, and TPIER_TEST_GPU is not set")
    return "cuda:0"


@pytest.fixture
def simulated_gpu(gpu):
    """For tests that rely on the simulator's settings, or on its second device."""
    if ON_REAL_GPU:
        pytest.skip("needs the simulator's settings")
    return gpu


@pytest.fixture(params=["cpu", "gpu"])
def device(request):
    return "cpu" if request.param == "cpu" else request.getfixturevalue("gpu")


@pytest.fixture
def offline(tmp_path, environment):
    """The command line, with no daemon and no socket named."""
    return Cli(tmp_path, environment)


@pytest.fixture
def serve(tmp_path, runtime_dir, environment):
    """Starts the test's daemon with the given options, and gives the command line for it."""
    with contextlib.ExitStack() as stack:

        def start(*words):
            path = runtime_dir / "socket"
            stack.enter_context(Daemon(path, environment, *words))
            return Cli(tmp_path, environment | {"TPIER_SOCKET": str(path)})

        yield start


@pytest.fixture
def tpier(serve):
    return serve("--host-limit", "1G")
