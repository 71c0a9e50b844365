"""Every twin, from the `TWINS` of each `*_twins.py` in this folder."""

from importlib import import_module
from pathlib import Path

_TOPICS = sorted(path.stem for path in Path(__file__).parent.glob("*_twins.py") if path.stem != "test_twins")
TWINS = tuple(twin for topic in _TOPICS for twin in import_module(f"tests.twins.{topic}").TWINS)
