"""Whatever tests share is in `tests.support`, so that a test module can be changed or deleted alone."""

import ast
import re

import pytest

from tests.support.helpers import ROOT

OUTSIDE_SUPPORT = re.compile(r"\.|tests\.(?!support\b)")
TEST_MODULE_IN_TEXT = re.compile(r"\btests\.(\w+\.)*test_")


def forbidden_imports(source):
    """Strings count too, since `importlib` and child processes import by name."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from filter(OUTSIDE_SUPPORT.match, (alias.name for alias in node.names))
        elif isinstance(node, ast.ImportFrom):
            module = "." * node.level + (node.module or "")
            yield from filter(OUTSIDE_SUPPORT.match, (f"{module}.{alias.name}" for alias in node.names))
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and TEST_MODULE_IN_TEXT.search(node.value):
            yield node.value


def test_tests_import_only_support_modules():
    files = [file for file in ROOT.glob("tests/**/*.py") if not file.samefile(__file__)]
    assert len(files) > 100
    assert [(file, name) for file in files for name in forbidden_imports(file.read_text("utf-8"))] == []


@pytest.mark.parametrize(
    "source",
    [
        "import tests.ops.test_files",
        "from tests.ops import test_files",
        "from tests import ops",
        "from . import test_files",
        "def helper(): from tests.conftest import cluster",
        "importlib.import_module('tests.ops.test_files')",
    ],
)
def test_each_kind_of_import_is_noticed(source):
    assert len(list(forbidden_imports(source))) == 1
