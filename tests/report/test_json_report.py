import json

import numpy as np
import pytest

from tests.samples import hostile_report, mixed_report
from unrace import Coverage, InputError, Result, render
from unrace.report.json_report import report_from_dict


def test_the_documented_fields_are_there():
    document = json.loads(render(mixed_report(), "json"))
    assert (document["schema"], document["verdict"]) == (1, "hazard")
    result = document["results"][2]
    assert (result["kernel"], result["verdict"]) == ("tuned", "hazard")
    assert result["coverage"]["checks"] == ["shared memory"]
    (finding,) = result["findings"]
    assert (finding["code"], finding["kind"], finding["severity"]) == ("operand-overwritten", "race", "error")
    accesses = [(access["line"], access["opcode"]) for access in finding["accesses"]]
    assert accesses == [(77, "wgmma.mma_async"), (80, "cp.async")]


@pytest.mark.parametrize("report", [mixed_report(), hostile_report()])
def test_nothing_is_lost_on_the_way_back(report):
    assert report_from_dict(json.loads(render(report, "json"))) == report


def test_numpy_and_infinite_numbers_become_strict_json():
    result = Result("k", coverage=Coverage(ctas_total=np.int64(4)), config={"limit": float("inf")})
    (table,) = json.loads(render(result, "json"), parse_constant=pytest.fail)["results"]
    assert (table["coverage"]["ctas_total"], table["config"]) == (4, {"limit": "inf"})


@pytest.mark.parametrize("table", [[], {"schema": 2, "results": []}, {"schema": 1, "results": [3]}])
def test_something_else_is_refused(table):
    with pytest.raises(InputError, match="report"):
        report_from_dict(table)
