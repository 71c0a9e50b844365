"""`read()` gives a made-up value. `unsure` launches hang on one, and `sure` ones do not."""

import runpy
import textwrap

import pytest

from unrace.virtual.taint.dependence import Dependence

PROGRAMS = {
    "data": """
        sure[1](4)
        n = read()
        sure[1](4)
        blocks, rest = divmod(n + 1, 8)
        unsure[blocks](4)
        unsure[1](size=rest)
        unsure[1](read())
    """,
    "through_calls": """
        def count():
            return int(read())
        def launch(kernel, n):
            kernel[1](n)
        def main():
            n = count()
            launch(unsure, n)
            launch(sure, 3)
        main()
    """,
    "repeated_hashing": """
        def distinct(size):
            hashes = set()
            for _ in range(2):
                sure[1](size)
                hashes.add((read(), read()))
            return len(hashes)
        failures = []
        for size in (1, 2):
            different = distinct(size)
            if different > 1:
                failures.append(size)
            print(f"{size}: {different}")
    """,
    "only_checked": """
        def compare():
            error = read()
            assert error < 1
            if error > 5:
                raise ValueError(error)
        compare()
        sure[1](4)
    """,
    "losses": """
        def step():
            sure[1](4)
            return read()
        losses, total = [], 0
        for _ in range(2):
            losses.append(step())
            total += step()
    """,
    "attribute": """
        class Router:
            def plan(self):
                self.tokens = read()
                if self.tokens:
                    self.complain()
            def complain(self):
                print("too many")
            def go(self):
                unsure[self.tokens](1)
        router = Router()
        router.plan()
        router.go()
        sure[1](4)
    """,
    "global": """
        sizes = {}
        def plan():
            sizes["n"] = read()
        def go():
            unsure[1](sizes["n"])
        plan()
        go()
    """,
    "changed_argument": """
        def plan(sizes):
            sizes.append(read())
        def main():
            sizes = []
            plan(sizes)
            unsure[1](*sizes)
        main()
    """,
    "closure": """
        def main():
            n = read()
            grid = lambda meta: n
            unsure[grid](1)
            def inner():
                unsure[1](n)
            inner()
        main()
    """,
    "generator": """
        def sizes():
            n = read()
            yield n
            yield n + 1
        kernel = unsure
        size = list(sizes())
        kernel[1](size)
    """,
    "chosen_value": """
        block = 64
        if read() == 0:
            block = 128
        unsure[1](block)
    """,
    "same_function_with_real_values": """
        def launch(kernel, source):
            n = source()
            kernel[1](n)
        launch(unsure, read)
        launch(sure, int)
    """,
    "no_source": """
        exec("n = read()")
        unsure[1](1)
    """,
}
BRANCHES = {
    "taken": "if read() == 0:\n    unsure[1](1)",
    "not_taken": "if read() > 0:\n    unsure[1](1)",
    "loop": "for index in range(read()):\n    unsure[1](1)",
    "comprehension": "sizes = [read() for _ in range(2)]\n[unsure[1](size) for size in sizes]",
    "conditional_expression": "n = read()\nn and unsure[1](1)",
    "in_a_later_call": """
        class Router:
            def plan(self):
                self.tokens = read()
            def go(self):
                if self.tokens:
                    self.launch()
            def launch(self):
                unsure[1](1)
        router = Router()
        router.plan()
        router.go()
    """,
    "early_return": """
        def go():
            unsure[1](1)
        def main():
            if not read():
                return
            go()
        main()
    """,
}


def trace(source, folder):
    dependence, launches, gaps = Dependence(), [], []

    def kernel(is_sure):
        return lambda *args, **kwargs: launches.append((is_sure, dependence.doubt() is None))

    class Kernel:
        def __init__(self, is_sure):
            self.launch = kernel(is_sure)

        def __getitem__(self, grid):
            return self.launch

    def read():
        gaps.extend(dependence.read("an output")[1])
        return 0

    path = folder / "program.py"
    path.write_text(textwrap.dedent(source))
    runpy.run_path(str(path), {"read": read, "sure": Kernel(True), "unsure": Kernel(False)})
    return launches, gaps


@pytest.fixture(autouse=True)
def _as_library(monkeypatch):
    """This module stands for torch and Triton, whose frames only pass values on."""
    monkeypatch.setitem(globals(), "__name__", "torch.stand_in")


@pytest.mark.parametrize("name", PROGRAMS)
def test_launches_are_doubted_exactly_when_they_depend(name, tmp_path):
    launches, gaps = trace(PROGRAMS[name], tmp_path)
    assert launches and not gaps
    assert [found for _, found in launches] == [expected for expected, _ in launches]


@pytest.mark.parametrize("name", BRANCHES)
def test_a_branch_that_decides_on_launches_is_a_gap(name, tmp_path):
    launches, gaps = trace(BRANCHES[name], tmp_path)
    assert not any(is_sure for _, is_sure in launches)
    assert {gap.file for gap in gaps} == {str(tmp_path / "program.py")}
