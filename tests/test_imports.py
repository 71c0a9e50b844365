"""What import-linter's contracts cannot say."""

import subprocess
import sys
from graphlib import TopologicalSorter

import grimp


def test_no_modules_import_each_other():
    graph = grimp.build_graph("unrace", cache_dir=None, exclude_type_checking_imports=True)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert set(TopologicalSorter(imports).static_order()) == graph.modules


def test_importing_unrace_loads_nothing_and_check_loads_no_framework():
    script = """
import sys, unrace
assert [name for name in sys.modules if name.startswith("unrace.")] == []
import unrace.cli.check
assert not {"torch", "triton", "jinja2", "pytest", "cuda"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
