from dataclasses import replace

import pytest

from tests.scanner import samples
from tests.scanner.samples import HAZARDOUS, LATENT, PLAIN, SAFE, needs_nvidia_tools
from unrace import Buffer, InputError, Launch
from unrace.engine import judge
from unrace.isa.ptx.parser import parse
from unrace.model.codes import lookup
from unrace.scanner import builds
from unrace.scanner.launches import SOURCE_CHECK, judge_binary, judge_registers


def registers(text):
    return judge_registers(parse(text, "kernel.ptx"), "kernel")


def kinds(result):
    return {(each.code, each.severity) for each in result.findings}


def test_a_safe_source_needs_no_assembler(monkeypatch):
    monkeypatch.setattr(builds, "build", lambda *_: pytest.fail("ptxas ran"))
    result = registers(SAFE)
    assert (result.findings, result.coverage.checks) == ((), (SOURCE_CHECK,))


@needs_nvidia_tools
def test_a_hazard_that_the_build_hides_is_a_note():
    result = registers(LATENT)
    assert kinds(result) - {("wgmma-serialized", "note")} == {("latent-register-hazard", "note")}
    assert "not present in the build by ptxas 1" in result.findings[-1].message


@needs_nvidia_tools
def test_an_accumulator_that_only_ptxas_protects_stays_a_warning():
    early = samples.ptx(
        samples.load("a"), samples.FENCE, samples.mma(), samples.COMMIT, samples.STORE, samples.wait()
    )
    result = registers(early)
    assert (result.verdict, result.findings[-1].severity) == ("clean", "warning")
    assert "not present in the build" in result.findings[-1].message


@needs_nvidia_tools
def test_a_hazard_that_the_build_has_is_an_error_at_the_sources_lines():
    result = registers(HAZARDOUS)
    assert kinds(result) == {("fragment-overwritten", "error")}
    lines = [HAZARDOUS.splitlines()[each.line - 1] for each in result.errors[0].accesses]
    assert lines == [samples.mma(), samples.load("a")]


@pytest.mark.parametrize("ptxas", ["no-such-ptxas", "false"])
def test_with_no_suitable_ptxas_it_stays_a_warning(monkeypatch, ptxas):
    monkeypatch.setenv("UNRACE_PTXAS", ptxas)
    result = registers(HAZARDOUS)
    assert kinds(result) == {("latent-register-hazard", "warning")}
    assert ptxas in result.coverage.skipped[0]


def test_functions_that_the_kernel_calls_are_checked(monkeypatch):
    monkeypatch.setenv("UNRACE_PTXAS", "false")
    helper = LATENT.replace(".visible .entry kernel", ".func helper").replace(".reqntid 128", "")
    assert kinds(registers(helper + ".entry kernel() { call helper; ret; }"))
    assert not kinds(registers(helper + ".entry kernel() { ret; }"))


@needs_nvidia_tools
def test_judge_adds_the_register_rule_to_the_engines_result():
    def judged(text):
        return judge(Launch(text, smem=4096, args={0: Buffer(), 1: 2}), global_memory="off")

    hazardous, plain = judged(HAZARDOUS), judged(PLAIN)
    assert ("fragment-overwritten", "error") in kinds(hazardous)
    assert {*hazardous.coverage.checks} > {*plain.coverage.checks, SOURCE_CHECK}
    assert hazardous.coverage.ctas_total == 1


@needs_nvidia_tools
def test_a_binary_without_ptx_is_scanned():
    image = samples.fatbin((2, 80, samples.cubin(PLAIN, "sm_80")), (2, 90, samples.cubin(HAZARDOUS)))
    assert judge_binary(image, "kernel").verdict == "hazard"
    assert judge_binary(samples.cubin(SAFE), "kernel").verdict == "clean"
    assert judge_binary(samples.cubin(SAFE), "other").verdict == "incomplete"
    assert "could not be scanned" in judge_binary(image[:100], "kernel").gaps[0].reason


@pytest.mark.parametrize("arch", ["gfx942", "gfx950"])
def test_a_triton_kernel_for_amd_is_clean_until_its_waits_go(arch):
    listing = samples.triton_matmul(arch)["amdgcn"]
    launch = Launch(listing, "matmul", arch, grid=(1, 1, 1), args={3: 128, 4: 256})
    assert judge(launch).verdict == "clean"
    broken = judge(replace(launch, ptx=listing.replace("s_waitcnt", "; s_waitcnt")))
    assert kinds(broken) >= {("missing-waitcnt", "error"), ("unfinished-write", "error")}
    assert broken.errors[0].accesses[0].file.endswith("triton_corpus.py")
    with pytest.raises(InputError, match="no kernel 'other'"):
        judge(replace(launch, kernel="other"))


def _sass(text):
    return samples.sass(*(line.rstrip(" ;") for line in text.splitlines()))


def _amd(text):
    return samples.amd(*text.splitlines(), arch="gfx950")


def _ptx(text):
    return registers(samples.ptx(*text.splitlines()))


@pytest.mark.parametrize(
    ("code", "check"),
    [
        ("fragment-overwritten", _sass),
        ("accumulator-in-flight", _sass),
        ("wgmma-serialized", _sass),
        ("latent-register-hazard", _ptx),
        ("missing-waitcnt", _amd),
        ("missing-wait-states", _amd),
        ("lds-load-not-awaited", _amd),
        ("lds-pending-at-barrier", _amd),
        ("packed-fp32-beside-mfma", _amd),
    ],
)
def test_the_examples_that_explain_prints_are_twins(code, check):
    entry = lookup(code)
    assert kinds(check(entry.broken)) == {(code, entry.severity)}
    assert check(entry.fixed).findings == ()
