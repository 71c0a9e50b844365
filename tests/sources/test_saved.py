import codecs
import contextlib
import json
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

import unrace
from tests.samples import SHIFT_PTX
from unrace import Buffer, InputError, Launch, Struct, TensorMap
from unrace.plumbing import reading
from unrace.sources.inputs import read_launches

sizes = st.integers(1, 256)
buffers = st.builds(
    Buffer, st.text(max_size=5), st.integers(0, 99), st.none() | sizes, st.none() | st.binary(max_size=9)
)
maps = st.builds(
    TensorMap,
    st.sampled_from([4, 8, 16]),
    st.tuples(sizes, sizes),
    st.sampled_from([0, 32, 128]),
    st.just(()) | st.tuples(sizes, sizes),
    st.just(()) | st.tuples(sizes),
    is_float=st.booleans(),
    buffer=buffers,
)
structs = st.builds(Struct, st.binary(max_size=9), st.dictionaries(sizes, buffers | maps, max_size=2))
arguments = st.integers(-(2**63), 2**64 - 1) | st.floats(allow_nan=False) | buffers | maps | structs
launches = st.builds(
    Launch,
    st.just(SHIFT_PTX),
    st.just("shift"),
    st.sampled_from([None, "sm_90a"]),
    st.tuples(sizes, sizes, sizes),
    smem=st.none() | st.integers(0, 9),
    args=st.dictionaries(st.integers(0, 9) | st.sampled_from(["n", "ks"]), arguments, max_size=3),
    dependent_launch=st.booleans(),
    config=st.dictionaries(st.text(max_size=3), st.none() | st.booleans() | sizes | st.text(max_size=3)),
    ptx_name=st.just("kernel.ptx"),
)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text("0123456789,x:@{-iu", max_size=8),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(["0", "i32", "f32", "buffer", "struct", "fields", "tensor_map", "box", "hex"]),
            inner,
            max_size=2,
        )
    ),
    max_leaves=6,
)


@pytest.fixture
def saved(tmp_path):
    (tmp_path / "shift.ptx").write_text(SHIFT_PTX)

    def write(**keys):
        path = tmp_path / "launch.json"
        path.write_text(json.dumps({"schema": 1, "file": "shift.ptx", **keys}, indent=1))
        return path

    return write


@given(launches)
def test_a_saved_launch_loads_as_it_was(tmp_path, launch):
    unrace.save_launch(launch, tmp_path / "launch.json")
    assert unrace.load_launch(tmp_path / "launch.json") == launch


@given(st.sampled_from(["args", "grid", "smem", "arch", "config", "launches", "kernel", "file"]), json_values)
def test_any_json_is_read_or_refused_with_a_message(saved, key, value):
    with contextlib.suppress(InputError):
        assert all(launch.ptx == SHIFT_PTX for launch in read_launches(saved(**{key: value})))


def test_launches_inherit_the_keys_beside_their_list(saved):
    path = saved(grid=4, args={"1": 5}, launches=[{}, {"grid": [2, 2], "args": {"0": "buffer:a"}}])
    assert [(launch.grid, launch.args) for launch in read_launches(path)] == [
        ((4, 1, 1), {1: 5}),
        ((2, 2, 1), {1: 5, 0: Buffer("a")}),
    ]


def test_many_shapes_of_one_build_are_compiled_once(saved, tmp_path, monkeypatch):
    builds = []
    monkeypatch.setattr(
        "unrace.sources.saved.compile_cuda", lambda *_, **flags: builds.append(flags["define"]) or SHIFT_PTX
    )
    (tmp_path / "kernel.cu").write_text("// source")
    path = saved(file="kernel.cu", launches=[{"grid": 1}, {"grid": 2}, {"define": "FIXED"}])
    assert (len(read_launches(path)), builds) == (3, [(), ("FIXED",)])


def test_options_win_over_the_file(saved):
    path = saved(grid=4, smem=16, arg_names=["out", "n"], args=[None, 5])
    launch = unrace.load_launch(path, grid=8, args={"n": 6})
    assert (launch.grid, launch.smem, launch.args) == ((8, 1, 1), 16, {"n": 6})


def test_a_launch_file_describes_other_code(saved, tmp_path):
    launch = unrace.load_launch(tmp_path / "shift.ptx", launch=saved(file=None, grid=7))
    assert (launch.kernel, launch.grid) == ("shift", (7, 1, 1))


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"schema": 2}, "it has schema 2, and this version of unrace reads schema 1"),
        ({"gird": 4}, "unknown key 'gird'; did you mean 'grid'"),
        ({"launches": [{}, {"grid": 0}]}, r"launches\[1\]: grid: expected a whole number of at least 1"),
        ({"launches": [{}, {}]}, "describes 2 launches"),
        ({"file": None}, "names no code"),
        ({"file": "gone.ptx"}, "cannot read .*gone.ptx"),
        ({"ptx": SHIFT_PTX}, "not both"),
        ({"kernel": "other"}, "has no kernel 'other'; it has shift"),
        ({"results": []}, "this is a report"),
    ],
)
def test_a_wrong_launch_names_the_cause(saved, keys, cause):
    with pytest.raises(InputError, match=cause):
        unrace.load_launch(saved(**keys))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"schema": 1,\n "grid": 4,}', "not valid JSON at line 2.*comma"),
        ('// mine\n{"schema": 1}', "JSON has no comments"),
        ('{"schema": 1, "grid": 4, "grid": 8}', "'grid' is given twice"),
        ('{"grid": 4}', 'needs "schema": 1'),
        ('{"args": ' + "[" * 100_000, "nested too deeply"),
    ],
    ids=["comma", "comment", "twice", "schema", "deep"],
)
def test_broken_json_names_the_cause(tmp_path, text, cause):
    (tmp_path / "launch.json").write_text(text)
    with pytest.raises(InputError, match=cause):
        unrace.load_launch(tmp_path / "launch.json")


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("utf-32"),
        lambda text: text.encode() + b"\0",
    ],
)
def test_files_read_the_same_however_they_were_saved(saved, tmp_path, resave):
    path = saved(grid=4, config={"name": "é"})
    expected = unrace.load_launch(path)
    for file in (path, tmp_path / "shift.ptx"):
        file.write_bytes(resave(file.read_text()))
    assert unrace.load_launch(path) == expected


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with open(tmp_path / "huge.ptx", "wb") as file:
        file.truncate(reading.MAX_FILE_BYTES + 1)
    with pytest.raises(InputError, match="larger than the limit of 512 MiB"):
        read_launches(tmp_path / "huge.ptx")


def test_a_failed_save_keeps_the_old_file(saved, tmp_path, monkeypatch):
    path = saved()
    before = path.read_text()

    def full_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.replace", full_disk)
    with pytest.raises(InputError, match="No space left"):
        unrace.save_launch(Launch(SHIFT_PTX), path)
    assert path.read_text() == before
    assert sorted(each.name for each in tmp_path.iterdir()) == ["launch.json", "shift.ptx"]


def test_a_grid_that_was_not_given_stays_so(saved, tmp_path):
    for keys in ({}, {"grid": 1}):
        launch = unrace.load_launch(saved(**keys))
        unrace.save_launch(launch, tmp_path / "again.json")
        again = unrace.load_launch(tmp_path / "again.json")
        assert launch.has_grid == again.has_grid == pickle.loads(pickle.dumps(again)).has_grid == bool(keys)
        assert again.grid == (1, 1, 1)


def test_the_first_release_saved_one_cta_by_leaving_the_grid_out(saved):
    assert unrace.load_launch(saved(file=None, ptx=SHIFT_PTX)).has_grid


def test_sizes_take_units_and_a_launch_may_be_cooperative(saved):
    launch = unrace.load_launch(saved(smem="48K", cooperative=True))
    assert (launch.smem, launch.cooperative) == (49152, True)


@pytest.mark.parametrize(
    ("text", "buffer"),
    [
        ("buffer,size=2KiB", Buffer(size_bytes=2048)),
        ("buffer:size=16", Buffer(size_bytes=16)),
        ("buffer:x+16,size=1M", Buffer("x", 16, 1 << 20)),
        ("tensor:bf16,3x5", Buffer(size_bytes=30, shape=(3, 5), strides=(5, 1), element_bytes=2)),
    ],
)
def test_a_buffer_can_state_its_size(saved, tmp_path, text, buffer):
    unrace.save_launch(unrace.load_launch(saved(args=[text])), tmp_path / "again.json")
    assert vars(unrace.load_launch(tmp_path / "again.json").args[0]) == vars(buffer)
