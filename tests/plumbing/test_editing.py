from hypothesis import given
from hypothesis import strategies as st

from unrace.plumbing.editing import with_edits
from unrace.plumbing.reading import decode

lines = st.lists(st.tuples(st.sampled_from(["ret;", "// é", "", "bar;"]), st.sampled_from(["\n", "\r\n"])))
encodings = st.sampled_from(
    [("", "cp1252"), ("", "utf-8"), *(("\ufeff", f"utf-{n}") for n in ("8", "16-be", "32-le"))]
)


@given(lines, lines, encodings)
def test_an_insertion_changes_no_other_byte(before, after, saved_as):
    mark, encoding = saved_as
    head, tail = ("".join(text + end for text, end in part) for part in ([("top", "\n"), *before], after))
    data = f"{mark}{head}after;\n{tail}end".encode(encoding)
    old = decode(data, "")
    end = before[-1][1] if before else "\n"
    expected = f"{mark}{head}fence;{end}after;\n{tail}end".encode(encoding)
    assert with_edits(data, old, old.replace("after;", "fence;\nafter;")) == expected
    assert with_edits(data, old, old) == data
