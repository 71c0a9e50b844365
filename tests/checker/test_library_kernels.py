import re
import subprocess
from pathlib import Path

import pytest

from unrace.checker.launch_check import check_launch
from unrace.model.launch import Launch

SOURCE = Path(__file__).with_name("library_kernels.cu")


@pytest.mark.nvcc
def test_each_kernel_gets_the_verdict_in_its_name(tmp_path):
    subprocess.run(["nvcc", "-ptx", "-w", "-arch=sm_90", SOURCE, "-o", tmp_path / "out.ptx"], check=True)
    ptx = (tmp_path / "out.ptx").read_text()
    names = re.findall(r"^KERNEL\((\w+)\)", SOURCE.read_text(), re.MULTILINE)
    verdicts = {name: check_launch(Launch(ptx, name, grid=(4, 1, 1), args={2: 5})).verdict for name in names}
    assert len(names) > 10
    assert verdicts == {name: name.partition("_")[0] for name in names}
