import tomllib
from pathlib import Path

import pytest

from tests.twins.table import TWINS
from tests.twins.twin import defined_kernels
from unrace.checker.launch_check import check_launch
from unrace.model import codes

each_twin = pytest.mark.parametrize("twin", TWINS, ids=lambda twin: twin.name)


def lines_named(finding, source):
    return {access.line for access in finding.accesses if Path(access.file).name == source.name}


@pytest.mark.nvcc
@each_twin
def test_broken_twin_is_reported_at_its_marked_lines(twin):
    result = check_launch(twin.launch(fixed=False), global_memory="full")

    named = [lines_named(finding, twin.source) for finding in result.findings if finding.code == twin.code]
    assert any(twin.reported_lines <= lines for lines in named), (result.findings, result.gaps)
    assert (result.verdict == "hazard") == (codes.lookup(twin.code).severity == "error")


@pytest.mark.nvcc
@each_twin
def test_fixed_twin_has_no_finding_at_all(twin):
    result = check_launch(twin.launch(fixed=True), global_memory="full")

    assert (result.findings, result.gaps) == ((), ())


def test_the_table_lists_every_kernel_and_each_has_a_marked_line():
    assert sorted(twin.name for twin in TWINS) == sorted(defined_kernels())
    assert all(twin.reported_lines for twin in TWINS)


def test_every_code_of_the_engine_has_a_twin():
    others = (Path(codes.__file__).with_name(name) for name in ("machine_code.toml", "launches.toml"))
    elsewhere = {code for path in others for code in tomllib.loads(path.read_text())}

    assert set(codes.catalogue()) - elsewhere == {twin.code for twin in TWINS}
