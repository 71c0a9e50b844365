"""Files that release 0.1.0 wrote open whole."""

import json
from pathlib import Path

import unrace
from unrace.report.json_report import report_from_dict

HERE = Path(__file__).parent


def test_a_saved_launch():
    launch = unrace.load_launch(HERE / "launch-1.json")
    assert (launch.grid, launch.has_grid, launch.block) == ((1, 1, 1), True, (64, 1, 1))
    assert launch.args == {0: unrace.Buffer("out", size_bytes=256, data=bytes(range(256))), 1: 7}
    assert launch.config == {"BLOCK": 64}


def test_a_report():
    (result,) = report_from_dict(json.loads((HERE / "report-1.json").read_text(encoding="utf-8")))
    (race,) = result.errors
    assert (result.verdict, result.config, race.code) == ("hazard", {"BLOCK": 64}, "read-write-race")
    assert [access.line for access in race.accesses] == [7, 8]


def test_a_baseline(cli, monkeypatch):
    monkeypatch.chdir(HERE)
    assert cli("check", "launch-1.json").code == 1
    assert cli("check", "launch-1.json", "--baseline", "baseline-1.json").code == 0
