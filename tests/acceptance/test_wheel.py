"""The package as pip installs it, in clean environments outside the checkout."""

import os
import re
import subprocess
import sys
import zipfile

import pytest
from harness import SOURCE_DIR

pytestmark = pytest.mark.skipif(
    not os.environ.get("TPIER_TEST_DOWNLOAD"), reason="builds wheels; run ./dev test --download"
)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    directory = tmp_path_factory.mktemp("wheel")
    subprocess.run(
        [sys.executable, "-m", "pip", "wheel", "-q", "-w", directory, SOURCE_DIR], check=True
    )
    (built,) = directory.iterdir()
    return built


def test_the_wheel_holds_the_package_and_two_programs(wheel, tmp_path):
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path)
        names = [name for name in archive.namelist() if ".dist-info/" not in name]
    root = SOURCE_DIR / "client/python"
    sources = {
        str(path.relative_to(root)) for end in ("py", "pyi") for path in root.rglob(f"*.{end}")
    }
    sources |= {"tensorpier/py.typed", "tensorpier/tpier_mdspan.hpp"}
    binaries = sorted(set(names) - sources)

    assert "-abi3-" in wheel.name
    assert {*sources, "tensorpier/_core.pyi", "tensorpier/torch/__init__.py"} <= set(names)
    assert [name.rpartition("/")[2] for name in binaries] == ["tpier", "tpierd", "_core.abi3.so"]
    for name in binaries:
        dynamic = subprocess.check_output(["readelf", "--dynamic", tmp_path / name], text=True)
        assert set(re.findall(r"NEEDED.*\[(lib\w+)", dynamic)) <= {"libc", "libm"}


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_readmes_example_needs_no_set_up(origin, request, runtime_dir, tmp_path):
    source = request.getfixturevalue("wheel") if origin == "wheel" else f"git+file://{SOURCE_DIR}"
    programs = tmp_path / "environment/bin"
    subprocess.run([sys.executable, "-m", "venv", programs.parent], check=True)
    subprocess.run([programs / "pip", "install", "-q", source, "numpy"], check=True)

    example = re.search(r"```python\n(.*?)```", (SOURCE_DIR / "README.md").read_text(), re.DOTALL)[
        1
    ]
    (tmp_path / "example.py").write_text(example)

    def run(program, *words):
        bare = {"XDG_RUNTIME_DIR": str(runtime_dir), "PATH": "/nonexistent"}
        return subprocess.check_output(
            [programs / program, *words], cwd=tmp_path, env=bare, text=True
        )

    try:
        printed = run("python", "example.py")
        assert printed.splitlines() == re.findall(r"^print\(.*# (.*)$", example, re.MULTILINE) != []
        assert "batch" in run("tpier", "ls")
    finally:
        run("tpier", "stop")
