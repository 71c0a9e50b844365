import json

import pytest

import unrace
from unrace.card.replay.assembling import assemble

SHARED_OPERAND = ("--grid", 528, "--smem", 24576, "--arg", "3=8")


@pytest.fixture
def cases(root):
    return root / "tests/cases/ptx"


def changed_lines(old, new):
    """What a diff would show, without the blank lines."""
    from difflib import unified_diff

    diff = unified_diff(
        *([line.strip() for line in each.splitlines() if line.strip()] for each in (old, new)), n=0
    )
    return [" ".join(line.split()) for line in diff if line[0] in "+-" and line[1] not in "+-"]


@pytest.mark.parametrize(
    ("name", "diff"),
    [
        ("matmul-sm90-barrier-removed", ["+bar.sync 0;"]),
        ("matmul-sm90-fence-removed", ["+fence.proxy.async.shared::cta;"]),
        ("recurrence-sm103-bv32-w8-s2-triton3.6.0", ["+fence.proxy.async.shared::cta;"]),
        ("shared-operand-triton3.6.0", ["-bar.sync 0;", "+bar.sync 0;"]),
    ],
)
def test_one_step_repairs_a_case_and_ptxas_takes_it(cases, name, diff):
    (case,) = (each for each in json.loads((cases.parent / "cases.json").read_text()) if name in each["file"])
    launch = unrace.load_launch(cases / f"{name}.ptx", smem=case["smem"], args=case["args"])
    fix = unrace.fix(launch)
    assert (fix.before.verdict, fix.after.verdict, fix.exit_code()) == ("hazard", "clean", 0)
    assert changed_lines(launch.ptx, fix.ptx) == diff and len(fix.changes) == 1
    assert assemble(fix.ptx, fix.after[0].kernel, "sm_103a" if "sm103" in name else "sm_90a")


def test_the_command_prints_the_change_and_keeps_the_files_line_ends(cli, cases, tmp_path):
    racy, out = tmp_path / "noyau é.ptx", tmp_path / "out dir/fixed.ptx"
    racy.write_bytes(
        b"\xef\xbb\xbf" + (cases / "shared-operand-triton3.6.0.ptx").read_bytes().replace(b"\n", b"\r\n")
    )
    outcome = cli("fix", racy, "-o", out, *SHARED_OPERAND)
    assert outcome.code == 0 and "error[operand-overwritten]" in outcome.stdout
    assert "move `bar.sync 0;`" in outcome.stdout and "kernels.py:79: " in outcome.stdout
    written = out.read_bytes()
    assert written.startswith(b"\xef\xbb\xbf") and written.count(b"\n") == written.count(b"\r\n")
    again = cli("fix", out, "-o", tmp_path / "again.ptx", *SHARED_OPERAND)
    assert again.stdout.startswith("clean as it is") and (tmp_path / "again.ptx").read_bytes() == written


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_a_clean_file_comes_back_byte_for_byte(cli, cases, tmp_path, encoding):
    data = ("// é\n" + (cases / "shared-operand-triton3.9.0.ptx").read_text()).encode(encoding)
    (tmp_path / "k.ptx").write_bytes(data)
    assert cli("fix", tmp_path / "k.ptx", "-o", tmp_path / "out.ptx", *SHARED_OPERAND).code == 0
    assert (tmp_path / "out.ptx").read_bytes() == data


def test_a_json_output_is_a_saved_launch_that_checks_clean(cli, cases, tmp_path):
    assert (
        cli("fix", cases / "shared-operand-triton3.6.0.ptx", "-o", tmp_path / "l.json", *SHARED_OPERAND).code
        == 0
    )
    assert cli("check", tmp_path / "l.json").code == 0


def test_the_input_is_never_overwritten(cli, tmp_path):
    (tmp_path / "k.ptx").write_text("kept")
    (tmp_path / "link.ptx").symlink_to("k.ptx")
    for out, message in (
        ("k.ptx", "never overwritten"),
        ("link.ptx", "never overwritten"),
        ("k.cu", "should end in"),
    ):
        outcome = cli("fix", tmp_path / "k.ptx", "-o", tmp_path / out)
        assert outcome.code == 2 and message in outcome.stderr
    assert (tmp_path / "k.ptx").read_text() == "kept"


@pytest.mark.parametrize(
    ("body", "code", "reason"),
    [
        ("@low bar.sync 1, 128; @!low bar.sync 2, 128;", 1, "own protocol"),
        ("mov.u32 t, tile; frobnicate.shared.b32 [t], t;", 3, "cannot be shown to be clean"),
    ],
)
def test_what_does_not_come_out_clean_is_not_written(cli, tmp_path, body, code, reason):
    (tmp_path / "k.ptx").write_text(
        ".version 8.0\n.target sm_90\n.address_size 64\n.visible .entry k() .reqntid 128 {\n"
        ".shared .b32 tile[4]; .reg .b32 t; .reg .pred low; mov.u32 t, %tid.x; setp.lt.u32 low, t, 64;\n"
        f"{body}\nret;\n}}\n"
    )
    outcome = cli("fix", tmp_path / "k.ptx", "-o", tmp_path / "out.ptx")
    assert outcome.code == code and reason in outcome.stdout and not (tmp_path / "out.ptx").exists()


def test_with_no_grid_one_cta_is_repaired_and_it_says_so(cli, cases, tmp_path):
    outcome = cli(
        "fix", cases / "shared-operand-triton3.6.0.ptx", "-o", tmp_path / "k.ptx", *SHARED_OPERAND[2:]
    )
    assert outcome.code == 0 and "only one CTA was checked" in outcome.stdout


def test_amd_code_is_refused():
    with pytest.raises(unrace.InputError, match="only check, run and scan take AMD code"):
        unrace.fix(unrace.Launch("k:\n s_endpgm\n", "k", "gfx950"))
