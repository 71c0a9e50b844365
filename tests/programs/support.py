"""What the tests of `run` and its relatives share."""

import os
import textwrap
from pathlib import Path

import pytest

FOLDER = Path(__file__).parent
PRELUDE = """\
from tiles import double, square
from unrace import TensorSpec
a, out = TensorSpec((64, 64), "bfloat16"), TensorSpec((64, 64), "float32")
"""
# Triton imports torch if it can, which takes longer than all the rest.
WITHOUT_TORCH = 'import sys; sys.modules["torch"] = None\n'


@pytest.fixture
def project(tmp_path, monkeypatch):
    """An empty project as the working folder, in which programs can import `tiles`."""
    (tmp_path / ".git").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(FOLDER), prepend=os.pathsep)
    return tmp_path


@pytest.fixture
def shared_cache(monkeypatch):
    """So that each kernel is compiled and checked once for all the tests."""
    monkeypatch.setenv("UNRACE_CACHE_DIR", os.path.join(os.environ["UNRACE_TEST_CACHE"], "unrace"))


def script(body, name="main.py"):
    first_line = "\n" if "import torch" in body else WITHOUT_TORCH
    Path(name).write_text(first_line + PRELUDE + textwrap.dedent(body), encoding="utf-8")
    return name
