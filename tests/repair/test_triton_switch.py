import re

import pytest

import unrace
from unrace import TensorSpec

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402
from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.experimental.gluon._runtime import GluonASTSource  # noqa: E402

from tests.cases.kernels import shared_operand  # noqa: E402
from unrace.model.cards import card_for  # noqa: E402
from unrace.repair import triton_switch  # noqa: E402

needs_the_fault = pytest.mark.skipif(
    triton.__version__.startswith("3.9"), reason="this release has the barrier"
)
TENSORS = (
    TensorSpec((128, 64), "bfloat16"),
    TensorSpec((9, 64, 64), "bfloat16"),
    TensorSpec((2, 128, 64), "float32"),
)


@needs_the_fault
def test_check_judges_the_repaired_kernel_only_while_the_switch_is_on():
    def verdict():
        return unrace.check(shared_operand, (2,), *TENSORS, 8, num_warps=8, arch="sm_90").verdict

    with unrace.fix_triton() as switch:
        assert verdict() == "clean"
    assert [change.line for change in switch.changes["shared_operand"]] == [79]
    assert verdict() == "hazard"


@pytest.fixture
def compiled(monkeypatch):
    """A real `CompiledKernel`. `launch_metadata` is the last call that Triton makes before it needs a GPU."""
    monkeypatch.setattr(triton_switch, "active_card", lambda: card_for("sm_90"))
    signature = {"a": "*bf16", "b": "*bf16", "out": "*fp32", "steps": "i32"}
    aligned = {(position,): [["tt.divisibility", 16]] for position in range(3)}
    source = GluonASTSource(shared_operand, signature, {}, aligned)
    kernel = triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": 8})
    monkeypatch.setattr(type(kernel), "_init_handles", lambda _: None)
    return kernel


@needs_the_fault
def test_a_race_that_the_first_launch_hides_is_repaired_at_the_next_and_cached(compiled, monkeypatch):
    original = compiled.kernel
    with unrace.fix_triton():
        compiled.launch_metadata((2,), 0, *TENSORS, 0)
        assert compiled.kernel == original
        compiled.launch_metadata((2,), 0, *TENSORS, 8)
        repaired = compiled.kernel
        assert repaired != original and repaired.startswith(b"\x7fELF")
    assert compiled.kernel == original
    monkeypatch.setattr(triton_switch, "repair", pytest.fail)
    monkeypatch.setattr(triton_switch, "make_backend", pytest.fail)
    with unrace.fix_triton():
        for steps in (0, 8):
            compiled.launch_metadata((2,), 0, *TENSORS, steps)
        assert compiled.kernel == repaired


def test_a_hazard_with_no_repair_is_refused_in_a_way_that_an_autotuner_catches(compiled):
    compiled.asm["ptx"] = re.sub(r"bar\.sync\s+0;", "bar.sync 0, 512;", compiled.asm["ptx"])
    with unrace.fix_triton():
        for _ in range(2):
            with pytest.raises(triton.runtime.errors.PTXASError, match="shared_operand has a hazard that"):
                compiled.launch_metadata((2,), 0, *TENSORS, 8)


@triton.jit
def scaled_product(a, b, scales, out, steps):
    rows = tl.arange(0, 64)
    tile = rows[:, None] * 64 + rows[None, :]
    total = tl.zeros((64, 64), tl.float32)
    for step in range(steps):
        product = tl.dot(tl.load(a + step * 4096 + tile), tl.load(b + step * 4096 + tile))
        total += product * tl.load(scales + step * 64 + rows)[:, None]
    tl.store(out + tile, total)


def test_gfx950_loses_its_packed_fp32_arithmetic_and_gfx942_does_not():
    def packed(arch):
        signature = {"a": "*fp16", "b": "*fp16", "scales": "*fp32", "out": "*fp32", "steps": "i32"}
        kernel = triton.compile(
            triton.compiler.ASTSource(scaled_product, signature), GPUTarget("hip", arch, 64)
        )
        return bool(re.search(r"v_pk_(fma|mul|add)_f32", kernel.asm["amdgcn"]))

    with unrace.fix_triton():
        assert (packed("gfx950"), packed("gfx942")) == (False, True)
    assert packed("gfx950")
