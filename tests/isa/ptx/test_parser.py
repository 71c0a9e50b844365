import re
from pathlib import Path
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from unrace.checker.launch_check import check_launch
from unrace.ir.operands import Address, Location, Vector
from unrace.isa.ptx import parser
from unrace.isa.ptx.parser import parse
from unrace.model.errors import InputError
from unrace.model.launch import Launch

HEAD = ".version 8.8\n.target sm_90a\n.address_size 64\n"
CASES = Path(__file__).parents[2] / "cases" / "ptx"


def kernel(body, rest=""):
    return parse(f"{HEAD}.entry k() {{\n{body}\n}}\n{rest}").kernels[0]


def test_operands():
    (instruction,) = kernel(
        "@!%p1 op.b32 .x::y {a, _}, d|p, [b + -4], [m, {x, 1}], 0x10U, 0f3F800000, !q, (1<<4)+2;"
    ).body
    assert (instruction.opcode, instruction.guard, instruction.negated) == ("op.b32.x::y", "%p1", True)
    places = Address("b", -4), Address("m", 0, ("x", 1))
    assert instruction.operands == (Vector(("a", "_")), Vector(("d", "p")), *places, 16, 0x3F800000, "!q", 18)


def test_inner_scopes_keep_repeated_labels_and_registers_apart():
    function = kernel("{ .reg .pred p; WAIT: @p bra WAIT; } " * 2 + "@p bra END; END: ret;")
    first, second, outer, _ = function.body
    assert len({first.guard, second.guard, outer.guard}) == 3
    assert [function.labels[branch.operands[0]] for branch in (first, second, outer)] == [0, 1, 3]


def test_an_inlined_library_line_gives_way_to_the_users():
    files = '.file 1 "mine.py"\n.file 2 "triton/language/standard.py"\n.section .debug_info { .b8 1 }'
    body = ".loc 1 7 0\n.loc 2 300 0, function_name $L__info_string0, inlined_at 1 7 0\nbar.sync 0;"
    assert kernel(body, files).body[0].location == Location("mine.py", 7)


def test_several_kernels_and_a_device_function():
    module = parse(
        HEAD + ".func f(.param .b32 a) { ret; } .entry a(.param .u64 p) { ret; } .entry b() { ret; }"
    )
    assert [function.name for function in module.kernels] == ["a", "b"]


def test_line_ends_and_a_byte_order_mark_change_nothing():
    text = (CASES / "shared-operand-triton3.6.0.ptx").read_text()
    plain, saved = (parse(each).kernels[0].body for each in (text, "\ufeff" + text.replace("\n", "\r\n")))
    assert [(i.opcode, i.ptx_line, i.location) for i in plain] == [
        (i.opcode, i.ptx_line, i.location) for i in saved
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (" \n", "is empty"),
        ("\x7fELF\x02\x01\0\0abc", "binary"),
        ("hello world", "is this PTX"),
        (HEAD + ".entry k() { ret;", "truncated"),
        (HEAD + ".entry k() {" + "{" * 200, "limit of 128"),
        (HEAD + ".entry k() { A: A: ret; }", "defined twice"),
    ],
)
def test_bad_text_names_its_cause(text, cause):
    with pytest.raises(InputError, match=cause):
        parse(text)


def test_a_file_past_the_size_limit_is_refused(monkeypatch):
    monkeypatch.setattr(parser, "MAX_TEXT_BYTES", 1 << 20)
    with pytest.raises(InputError, match="limit of 1 MiB"):
        parse(" " * (2 << 20))


@given(st.text(alphabet='ab%.{}[]();:,@!|"/*\n 01x-+', max_size=60))
def test_any_body_parses_or_is_refused(body):
    try:
        assert kernel(body).name == "k"
    except InputError as error:
        assert "<ptx>" in str(error)


def damaged(random, text):
    tokens = re.findall(r"[\w%$]+|\s+|.", text)
    for _ in range(random.randint(1, 3)):
        at = random.randrange(len(tokens))
        tokens[at] = random.choice(
            ["", random.choice(tokens), "-1", "4294967296", "{%r1, %r2}", "[%r1]", tokens[at] * 2]
        )
    return "".join(tokens)


@pytest.mark.parametrize("name", ["shared-operand-triton3.6.0", "recurrence-sm103-bv32-w8-s2-triton3.7.1"])
def test_damaged_ptx_gets_a_verdict_or_a_clear_error(name):
    text = re.sub(r"//.*|\.loc.*", "", (CASES / f"{name}.ptx").read_text())
    random, outcomes = Random(name), set()
    for _ in range(150 if len(text) < 30_000 else 25):
        try:
            launch = Launch(
                damaged(random, text), grid=(1, 1, 1), args=dict.fromkeys([3 if "shared" in name else 6], 4)
            )
            outcomes.add(check_launch(launch).verdict)
        except InputError:
            outcomes.add("refused")
    assert "refused" in outcomes and len(outcomes) > 1
