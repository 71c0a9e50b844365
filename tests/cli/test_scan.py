import json

import pytest

from tests.scanner.samples import amd_text

MFMA = "v_mfma_f32_16x16x32_bf16 v[0:3], v[4:7], v[8:11], 0"
LISTINGS = {
    "clean": amd_text(MFMA, arch="gfx950"),
    "suspect": amd_text(MFMA, "v_pk_mul_f32 v[12:13], v[12:13], v[14:15] op_sel:[0,1]", arch="gfx950"),
    "racy": amd_text(MFMA, "v_mov_b32 v12, v0", arch="gfx950"),
    "older": amd_text(arch="gfx90a"),
    "foreign": "Dear reader,\n",
}


@pytest.mark.parametrize(
    ("names", "flags", "code"),
    [
        (["clean", "suspect"], [], 0),
        (["suspect"], ["--strict"], 1),
        (["older", "racy"], [], 1),
        (["clean", "older"], [], 3),
        (["clean", "older"], ["--arch", "gfx950"], 0),
        (["foreign", "racy"], [], 2),
    ],
)
def test_exit_codes(cli, tmp_path, names, flags, code):
    for name in names:
        (tmp_path / name).write_text(LISTINGS[name])
    outcome = cli("scan", *(tmp_path / name for name in names), *flags)
    assert outcome.code == code
    assert ("foreign holds no GPU code" in outcome.stderr) == (code == 2)
    assert ("error[missing-wait-states]" in outcome.stdout) == ("racy" in names)


def test_json_names_both_instructions(cli, tmp_path):
    (path := tmp_path / "gemm.s").write_text(LISTINGS["racy"])
    (result,) = json.loads(cli("scan", path, "--format", "json").stdout)["results"]
    accesses = [(each["file"], each["line"], each["opcode"]) for each in result["findings"][0]["accesses"]]
    assert accesses == [(str(path), 3, MFMA.split()[0]), (str(path), 4, "v_mov_b32")]
