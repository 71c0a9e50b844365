from dataclasses import replace

import pytest

from tests.samples import ROOT, hang, hostile_report, mixed_report, race
from unrace import Access, Coverage, InputError, Report, Result, render
from unrace.model.results import Wait
from unrace.report import wording
from unrace.report.matrix import build_matrix
from unrace.report.wording import kernel_name

MIXED = """\
error[operand-overwritten]: the tile is refilled while the tensor core reads it
  tests/cases/kernels.py:77  pending = hopper.warpgroup_mma(a_tile, b_tile, total, is_async=True)
      read by warps 4-7, 8192 bytes (wgmma.mma_async, CTA 0, PTX line 210)
  tests/cases/kernels.py:80  async_load(b_tile, b + (step + 1) * 4096 + b_offsets)
      cp.async, warps 0-3, CTA 0, PTX line 260
  in: tuned (sm_90 BV=32 num_warps=8 num_stages=2), and 1 more
  help: add a `bar.sync`

error[hang]: no warp can move
  tests/cases/kernels.py:79  total = hopper.warpgroup_mma_wait(0, deps=[pending])
      mbarrier.try_wait
  blocked: warps 0-3 of CTA 129 on mbarrier full[0]; 9216 bytes never came
      waiting for warp 4 of CTA 128
  blocked: warp 4 of CTA 128 on mbarrier empty[0]; 1 of 2 arrivals never came
      waiting for CTA 129
  in: grouped (sm_90)

incomplete: this address depends on loaded data
  tests/cases/kernels.py:36  delta = tl.load(v + values, live[:, None]) - seen
      PTX line 99
  in: tuned (sm_90 BV=32 num_warps=16 num_stages=3)

hazard: tuned (sm_90 BV=32): 2 hazard, 1 incomplete, 3 clean
  num_warps  num_stages=2  num_stages=3
  4          clean         clean
  8          hazard        hazard
  16         clean         incomplete
hazard: grouped (sm_90): 528 of 528 CTAs covered in 1 class

not checked: races between CTAs
hazard: 7 checked (3 hazard, 1 incomplete, 3 clean)
"""


def test_a_report_reads_like_a_compilers(monkeypatch):
    monkeypatch.chdir(ROOT)
    assert render(mixed_report()) == MIXED


def test_verbose_adds_the_timeline_and_the_coverage():
    text = render(mixed_report(), verbose=True)
    assert ">  tensor core  wgmma.mma_async" in text
    assert "checked: shared memory\nassumed: pointers do not alias\n" in text


def test_a_file_cannot_drive_the_terminal():
    text = render(hostile_report(), verbose=True)
    assert "\x1b" not in text and "\\x1b[31m" in text


def test_source_built_on_another_machine_is_found_beside_the_ptx(tmp_path):
    (tmp_path / "moved.py").write_bytes(b"\xef\xbb\xbf" + b"\r\n" * 76 + b"the_line()\r\n")
    result = Result("k", findings=(race("C:\\build\\moved.py"),), source=str(tmp_path / "k.ptx"))
    assert f"{tmp_path}/moved.py:77  the_line()\n" in render(result)


def test_a_clean_verdict_counts_its_warnings():
    result = Result("k", "sm_90", (replace(race(), severity="warning"),))
    assert render(result).endswith("clean: k (sm_90): 1 warning\n")


def test_a_wait_that_an_access_describes_is_not_told_twice():
    access = Access("k.cu", 3, "bar.sync", "warp 0: blocked on barrier 1; 32 threads never came")
    waits = (Wait("warp 0", "barrier 1", "32 threads never came", ("warp 1",), access=0),)
    text = render(Result("k", findings=(replace(hang(), accesses=(access,), waits=waits),)))
    assert text.count("barrier 1") == 1 and "      waiting for warp 1\n" in text


def test_skipped_checks_that_differ_in_numbers_share_a_line():
    results = tuple(Result("k", coverage=Coverage(skipped=(f"{size} CTAs",))) for size in (8, 16, 32))
    assert "not checked: 8 CTAs (and 2 alike)\n" in render(Report(results))


def test_an_empty_report_is_not_clean():
    assert render(Report()) == "incomplete: nothing was checked\n"


def test_scattered_configurations_are_listed_one_to_a_row():
    matrix = build_matrix([Result("k", config={"m": size, "n": size}) for size in (128, 64, 1024)])
    assert matrix.columns == ("verdict",)
    assert [row.labels for row in matrix.rows] == [("64", "64"), ("128", "128"), ("1024", "1024")]


@pytest.mark.parametrize(
    ("numbers", "text"), [([3], "CTA 3"), ([129, 128], "CTAs 128, 129"), ([0, 1, 2, 3, 8], "CTAs 0-3, 8")]
)
def test_runs_of_numbers_are_shortened(numbers, text):
    assert wording.numbered("CTA", numbers) == text


def test_an_unknown_format_lists_the_known_ones():
    with pytest.raises(InputError, match="text, json, sarif, html"):
        render(Report(), "xml")


def test_a_long_mangled_name_is_cut_to_its_scopes_and_a_checksum():
    first, second = (
        kernel_name(f"_ZN7cutlass13device_kernelIN{'4cute' * 20}ELi{n}EEEvT_") for n in (64, 128)
    )
    assert first != second and first.startswith("cutlass::device_kernel<...> #")
    assert kernel_name("_Z7reversePf") == "reverse(float*)"
