"""`unrace run` puts this folder on PYTHONPATH, so that the program and its subprocesses start recording."""

import importlib.util
import os
import sys


def _start() -> None:
    folder = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != folder]
    if importlib.util.find_spec("unrace"):  # The program may start some other Python.
        from unrace.programs.recording import start

        start()
    ours = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__):
        importlib.import_module(__name__)
    else:
        sys.modules[__name__] = ours


_start()
