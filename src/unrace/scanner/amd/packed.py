"""Packed FP32 arithmetic beside MFMAs on gfx950: a suspected erratum, which no wait cures.

In the racy and stable pair published with LLVM issue 206825, only the racy kernel feeds a low lane from a
high register (`op_sel`) after an MFMA; both do so before the first. rocMLIR's pull request 2459 blames the
same form.
"""

from collections.abc import Iterator

from unrace.isa.amd.listing import AmdProgram
from unrace.isa.amd.opcodes import Kind
from unrace.scanner.paths import Paths
from unrace.scanner.summary import Violation

_CODE = "packed-fp32-beside-mfma"


def violations(program: AmdProgram) -> Iterator[Violation]:
    """At most one, since the remedy is for the whole kernel."""
    code, packed_f32, matrix = program.instructions, Kind.PACKED_F32, Kind.MFMA
    packed = [index for index, each in enumerate(code) if each.kind & packed_f32]
    mfmas = [index for index, each in enumerate(code) if each.kind & matrix] if packed else []
    if not mfmas:
        return
    after = Paths(program, [*packed, *mfmas]).after(mfmas, until=set(mfmas))
    if suspects := [index for index in packed if index in after and code[index].kind & Kind.CROSSED]:
        does = f"feeds its low lane from a high register (op_sel); {len(suspects)} such follow an MFMA"
        yield Violation(_CODE, after[suspects[0]], "runs on the matrix core", suspects[0], does)
        return
    shown = next((index for index in packed if index in after), packed[0])
    yield Violation(
        _CODE,
        after.get(shown, mfmas[0]),
        "runs on the matrix core",
        shown,
        f"is one of {len(packed)} packed FP32 instructions; none that follows an MFMA has the suspect op_sel",
        "note",
        "packed FP32 arithmetic runs beside MFMAs, though not in the form of the suspected gfx950 erratum",
    )
