"""The package under test is the build directory's. Its daemons are the test's own."""

import inspect
import os
import sys
from pathlib import Path
from unittest import mock

import pytest
from harness import BUILD_DIR, SOURCE_DIR

PACKAGE_PATH = BUILD_DIR / "client/python"
sys.path.insert(0, str(PACKAGE_PATH))

import isolation  # noqa: E402
import tensorpier as tp  # noqa: E402


def pytest_configure(config):
    config.addinivalue_line("markers", "isolated: runs in an interpreter of its own")
    # NumPy's tests, which are imported as they are, parametrise with a generator.
    config.addinivalue_line("filterwarnings", "ignore:Passing a non-Collection iterable")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Only a new process can find the simulated libcuda, so tests on a GPU are isolated too."""
    given = pyfuncitem.funcargs
    on_gpu = "gpu" in given or given.get("device", "cpu") != "cpu"
    if not on_gpu and not pyfuncitem.get_closest_marker("isolated"):
        return None
    test = pyfuncitem.function
    isolation.call(test, {name: given[name] for name in inspect.signature(test).parameters})
    return True


@pytest.fixture(autouse=True)
def own_environment(environment):
    """Gives this process, and so its children, the test's runtime directory and the package."""
    search_path = [PACKAGE_PATH, Path(__file__).parent, SOURCE_DIR / "tests"]
    variables = {"PYTHONPATH": os.pathsep.join(map(str, search_path)), "JAX_PLATFORMS": "cpu"}
    with mock.patch.dict(os.environ, environment | variables, clear=True):
        yield


@pytest.fixture
def pier(own_environment, tpier):
    os.environ["TPIER_SOCKET"] = tpier.environment["TPIER_SOCKET"]
    with tp.connect() as connected:
        yield connected


def framework(name):
    return pytest.importorskip(name, reason=f"needs {name}; run ./dev test --frameworks")


@pytest.fixture
def torch():
    return framework("torch")


@pytest.fixture
def jax():
    return framework("jax")


@pytest.fixture
def timm():
    return framework("timm")
