"""A rehearsal has every package that the tests use, which the other machine does not."""

import ast
import sys

import make
from device_tests import OPTIONAL


def imported_on_loading(path):
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module.split(".")[0]


def test_every_import_is_bundled_required_or_optional():
    files = [path for path in make.sources() if path.suffix == ".py"]
    bundled = {"tensorpier", *(path.stem for path in files)}
    known = bundled | {"numpy", "pytest"} | OPTIONAL | sys.stdlib_module_names

    strangers = {path.name: set(imported_on_loading(path)) - known for path in files}
    assert not {name: modules for name, modules in strangers.items() if modules}
