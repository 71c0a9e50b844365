import pytest

from tests.scanner.samples import found, sass
from unrace.isa.sass.listing import read_listing
from unrace.model.errors import InputError
from unrace.scanner.sass.rules import check_program

FRAGMENT, ACCUMULATOR = "fragment-overwritten", "accumulator-in-flight"
MMA = "HGMMA.64x16x16.F32 R24, R32, gdesc[UR4], R24, gsb0"
OTHER = "HGMMA.64x16x16.F32 R40, R48, gdesc[UR4], R40, gsb0"
EMPTY_COMMIT = "HGMMA.64x8x16.F16 RZ, gdesc[URZ], RZ, !UPT, gsb0"


def wait(groups=0):
    return f"WARPGROUP.DEPBAR.LE gsb0, {groups:#x}"


@pytest.mark.parametrize(
    ("instruction", "code"),
    [
        ("MOV R32, RZ", FRAGMENT),
        ("@!P2 IMAD.MOV.U32 R35, RZ, RZ, 0x43", FRAGMENT),
        ("MOV R36, R35", None),
        ("LDS.128 R32, [R2]", FRAGMENT),
        ("LDSM.16.MT88.4 R32, [R2+UR4]", FRAGMENT),
        ("LDG.E.128 R20, desc[UR8][R32.64]", None),
        ("LDG.E.128 R22, desc[UR8][R2.64]", ACCUMULATOR),
        ("IMAD.WIDE R34, R2, 0x10, R8", FRAGMENT),
        ("SHFL.BFLY PT, R33, R2, 0x1, 0x1f", FRAGMENT),
        ("SHFL.BFLY PT, R2, R33, 0x1, 0x1f", None),
        ("LOP3.LUT P0, R34, R2, 0x1, RZ, 0xc0, !PT", FRAGMENT),
        ("IADD3 R2, P0, R32, 0x1, RZ", None),
        ("ISETP.NE.AND P0, PT, R32, RZ, PT", None),
        ("FCHK P0, R32, R33", None),
        ("R2UR UR4, R32", None),
        ("ATOMG.E.ADD.STRONG.GPU PT, R32, desc[UR8][R2.64], R5", FRAGMENT),
        ("SYNCS.PHASECHK.TRANS64.TRYWAIT P0, [UR4], R32", None),
        ("STS.128 [R2], R32", None),
        ("STS.64 [R2], R30", ACCUMULATOR),
        ("STSM.16.M88.4 [R2], R24", ACCUMULATOR),
        ("FMUL R0, -|R31|.reuse, R2", ACCUMULATOR),
        ("CS2R R24, SRZ", ACCUMULATOR),
        ("MOV R23, UR24", None),
        ("@!PT LDS R32, [RZ]", None),
        ("HGMMA.64x16x16.F32 R24, R36, gdesc[UR8], R24", None),
        ("HGMMA.64x16x16.F32 R40, R24, gdesc[UR8], R40", ACCUMULATOR),
        ("HGMMA.64x16x16.F32 R32, gdesc[UR8], RZ, !UPT", FRAGMENT),
    ],
)
def test_what_an_instruction_may_do_before_the_wait(instruction, code):
    assert found(sass(MMA, instruction, wait())) == ([(code, "error", 0, 1)] if code else [])
    assert not sass(MMA, wait(), instruction).errors


@pytest.mark.parametrize(
    ("mma", "size"),
    [
        ("HGMMA.64x256x16.F32.BF16 R24, gdesc[UR4].tnspB, R24", 128),
        ("HGMMA.64x64x16.F16 R24, gdesc[UR4], R24", 16),
        ("QGMMA.64x32x32.F32.E4M3.E5M2 R24, gdesc[UR4], RZ, !UPT", 16),
        ("IGMMA.SP.64x16x64.S8.S8 R24, gdesc[UR4], R24, R2", 8),
        ("BGMMA.64x8x256.AND.POPC R24, gdesc[UR4], R24", 4),
    ],
)
def test_the_accumulator_ends_where_its_shape_says(mma, size):
    assert sass(f"{mma}, gsb0", f"MOV R0, R{24 + size - 1}").errors
    assert not sass(f"{mma}, gsb0", f"MOV R0, R{24 + size}").errors


@pytest.mark.parametrize("later", range(3))
@pytest.mark.parametrize("keeps", range(3))
@pytest.mark.parametrize("group", [OTHER, EMPTY_COMMIT])
def test_a_wait_leaves_the_newest_groups(later, keeps, group):
    assert bool(sass(MMA, *[group] * later, wait(keeps), "MOV R32, RZ").errors) == (keeps > later)


def test_gmmas_without_gsb0_belong_to_the_next_group():
    opened = MMA.removesuffix(", gsb0")
    assert found(sass(opened, wait(), "MOV R32, RZ")) == [(FRAGMENT, "error", 0, 2)]
    assert found(sass(opened, OTHER, wait(1), "MOV R32, RZ")) == [(FRAGMENT, "error", 0, 3)]
    assert found(sass(opened, OTHER, wait(), "MOV R32, RZ")) == []


def test_the_back_edge_is_followed():
    def loop(keeps):
        first, second = ("LDS.128 R32, [R2]", MMA, wait(keeps)), ("LDS.128 R48, [R2]", OTHER, wait(1))
        return sass(".L_x_0:", *first, *second, "@P0 BRA `(.L_x_0)", wait())

    assert found(loop(1)) == []
    assert found(loop(2)) == [(FRAGMENT, "error", 5, 4)]


@pytest.mark.parametrize(
    ("lines", "is_hazard"),
    [
        ([MMA, f"@P0 {wait()}", "MOV R32, RZ"], True),
        ([MMA, f"@P0 {wait()}", "@P0 MOV R32, RZ"], False),
        ([MMA, f"@P0 {wait()}", "PLOP3.LUT P0, PT, PT, PT, P1, 0x80, 0x0", "@P0 MOV R32, RZ"], True),
        ([f"@UP0 {MMA}", "@!UP0 MOV R32, RZ"], False),
        ([MMA, "@P0 BRA `(.L_x_1)", wait(), ".L_x_1:", "MOV R32, RZ"], True),
        (["@P0 BRA `(.L_x_0)", MMA, ".L_x_0:", "@P0 BRA `(.L_x_1)", wait(), ".L_x_1:", "MOV R32, RZ"], False),
        ([MMA, "BRA `(.L_x_1)", "MOV R32, RZ", ".L_x_1:"], False),
        ([MMA, "BRA.DIV UR4, `(.L_x_1)", "MOV R32, RZ", ".L_x_1:"], True),
        ([MMA, "@P0 BRA P1, `(.L_x_1)", "@P0 MOV R32, RZ", ".L_x_1:"], True),
        (
            [
                MMA,
                'BRX R4 -0x20 (*"BRANCH_TARGETS .L_x_1,.L_x_2"*)',
                ".L_x_1:",
                "EXIT",
                ".L_x_2:",
                "MOV R32, RZ",
            ],
            True,
        ),
        ([MMA, "@P0 EXIT", "MOV R32, RZ"], True),
        ([".L_x_0:", "MOV R32, RZ", MMA, "@P0 CALL.REL.NOINC `(.L_x_0)", wait()], True),
    ],
)
def test_branches_and_predicates(lines, is_hazard):
    result = sass(*lines)
    assert result.verdict == ("hazard" if is_hazard else "clean")


@pytest.mark.parametrize(("clobbered", "expected"), [("R4", []), ("R33", [(FRAGMENT, "error", 2, 3)])])
def test_a_call_has_its_callees_effect_and_returns_to_its_own_site(clobbered, expected):
    call, helper = (
        "CALL.REL.NOINC `($divide)",
        ("$divide:", f"MOV {clobbered}, RZ", "RET.REL.NODEC R2 `(kernel)"),
    )
    assert found(sass(call, "MOV R32, RZ", MMA, call, wait(), "EXIT", *helper)) == expected


@pytest.mark.parametrize("instruction", ["CALL.ABS.NOINC `(vprintf)", "BRX R4 -0x20", "NEWOP R32, R2"])
def test_what_cannot_be_followed_matters_only_with_a_gmma_in_flight(instruction):
    result = sass(MMA, instruction, wait())
    assert (result.verdict, result.gaps[0].line) == ("incomplete", 4)
    assert sass(MMA, wait(), instruction).verdict == "clean"


def test_serialised_gmmas_get_a_note():
    assert found(sass(MMA, wait(), MMA, wait())) == [("wgmma-serialized", "note", 0, 2)]
    assert found(sass(MMA, wait(), "FMUL R24, R24, R2", MMA, wait())) == []
    assert found(sass(MMA, MMA, wait())) == []


CUOBJDUMP = f"""
	code for sm_90a
		Function : first
        /*0000*/                   LDS.128 R32, [R2] ;      /* 0x00000a00ff017b82 */
                                                            /* 0x000e620000000800 */
        /*0010*/                   {MMA} ;                  /* 0x00000a00ff017b82 */
        /*0020*/                   {wait()} ;               /* 0x00000a00ff017b82 */
        /*0030*/               @P0 BRA 0x0 ;                /* 0x00000a00ff017b82 */
        /*0040*/                   EXIT ;
        /*0050*/                   BRA 0x50;
        /*0060*/                   NOP;
	code for sm_80
		Function : second
        /*0000*/                   EXIT ;
"""
TRITON = f"Function:first\nLBB0:\n--:-:1:-:2\tLDS.128 R32, [R2];\n02:-:-:Y:1\t{MMA};\n--:-:-:-:1\t{wait()};\n"
TRITON += "--:-:-:-:5\t@P0 BRA LBB0;\n--:-:-:-:5\tEXIT;\n"


def verdicts(lines):
    return [(each.kernel, each.verdict) for each in map(check_program, read_listing(lines, "listing"))]


@pytest.mark.parametrize(("text", "others"), [(CUOBJDUMP, [("second", "incomplete")]), (TRITON, [])])
def test_other_listing_formats(text, others):
    lines = text.splitlines()
    assert verdicts(lines) == [("first", "clean"), *others]
    assert verdicts([line for line in lines if "DEPBAR" not in line]) == [("first", "hazard"), *others]


def test_a_listing_that_is_cut_short_is_never_clean():
    end = CUOBJDUMP.index("/*0030*/")
    assert verdicts(CUOBJDUMP[:end].splitlines()) == [("first", "incomplete")]
    with pytest.raises(InputError, match=r"line 8: .* cut short"):
        verdicts(CUOBJDUMP[: end + 32].splitlines())


def test_findings_name_the_users_line_from_the_line_table():
    inlined = '//## File "mma.cuh", line 7 inlined at "gemm.cu", line 40'
    lines = [
        inlined,
        '//## File "gemm.cu", line 40',
        f"{MMA};",
        '//## File "gemm.cu", line 36',
        "MOV R32, RZ;",
    ]
    (finding,) = check_program(next(read_listing(lines, "listing"))).findings
    assert [(each.file, each.line) for each in finding.accesses] == [("gemm.cu", 40), ("gemm.cu", 36)]
