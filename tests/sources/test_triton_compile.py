import re
from collections import namedtuple

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from tests.programs.case_sources import CASES, call_of, cases
from tests.programs.support import shared_cache  # noqa: F401
from tests.programs.tiles import double
from unrace import Buffer, InputError, TensorMap, TensorSpec
from unrace.isa.ptx.parser import parse
from unrace.model.cards import card_for
from unrace.plumbing.cache import Cache
from unrace.sources.triton.compile import compile_call, launches
from unrace.sources.triton.hooks import Interceptor
from unrace.sources.triton.listening import Collector, Listener
from unrace.sources.triton.pipeline import Pipeline
from unrace.sources.triton.selection import Selection

pytestmark = pytest.mark.usefixtures("shared_cache")
FLOATS = TensorSpec(1024, "float32")


def one(kernel, *args, arch="sm_90", grid=(1,), **meta):
    (launch,) = launches(kernel, grid, args, meta, arch)
    if arch.startswith("sm"):
        assert len(launch.args) == len(parse(launch.ptx, "").functions[launch.kernel].params)
    return launch


def named(launch):
    return dict(zip(launch.arg_names, launch.args.values(), strict=True))


def instructions(ptx):
    lines = (line.strip() for line in ptx.partition(".section")[0].splitlines())
    return [line for line in lines if line and not line.startswith(("//", ".file"))]


@pytest.mark.parametrize("name", ["matmul-sm90", "shared-operand"])
def test_the_ptx_is_what_triton_itself_compiles(name):
    case = cases()[name]
    if case["triton"] != triton.__version__:
        pytest.skip("the cases have no PTX from this Triton")
    kernel, grid, args, meta = call_of(case)
    launch = one(kernel, *args, grid=grid, **meta)
    assert instructions(launch.ptx) == instructions((CASES.parent / case["file"]).read_text())
    assert launch.smem == case["smem"]
    assert {key: launch.args[int(key)] for key in case["args"]} == case["args"]


def test_every_kind_of_tensor_gives_the_same_launch():
    makers = [torch.empty, lambda n: torch.empty(n, device="meta"), lambda n: np.empty(n, np.float32)]
    expected = one(double, TensorSpec(256, tl.float32), TensorSpec(256, np.float32), 256, grid=4)
    for make in makers:
        assert (
            one(double, make(256), make(256), np.int64(256), grid=lambda meta: (256 // meta["BLOCK"],))
            == expected
        )


@pytest.mark.parametrize("whole", [torch.empty(1028), np.empty(1028, np.float32)], ids=["torch", "numpy"])
def test_alignment_divisibility_and_ones_specialise(whole):
    def is_vectorised(source, n):
        return "ld.global.v4" in one(double, source, FLOATS, n, BLOCK=1024).ptx

    assert is_vectorised(whole[4:], 1024)
    assert not is_vectorised(whole[1:], 1024)
    assert not is_vectorised(whole[4:], 1023)
    assert "n" not in one(double, whole, FLOATS, 1).arg_names


def test_views_share_a_buffer_and_small_integers_have_contents():
    table = torch.arange(8, dtype=torch.int32)
    arguments = named(one(double, table[4:], table, 4))
    assert arguments["source"] == Buffer("source", 16, 32, table.numpy().tobytes())
    assert arguments["target"] == Buffer("source", 0, 32, table.numpy().tobytes())


@triton.jit
def copy_tile(source, target):
    target.store([0, 0], source.load([0, 0]))


def test_a_descriptor_is_a_tensor_map_where_there_is_tma():
    matrix = torch.empty(256, 192, dtype=torch.float16)
    descriptors = [
        TensorDescriptor.from_tensor(tensor, [32, 64]) for tensor in (matrix[:, :128], matrix.clone())
    ]
    tensor_map = named(one(copy_tile, *descriptors))["source"]
    assert tensor_map.element_type == "f16"
    assert tensor_map == TensorMap(
        16, (64, 32), 128, (128, 256), (384,), (1, 1), buffer=Buffer("source", 0, 256 * 384)
    )
    assert named(one(copy_tile, *descriptors, arch="sm_80"))["source"] == Buffer("source", 0, 256 * 384)


@triton.jit
def own_descriptor(matrix):
    tiles = tl.make_tensor_descriptor(matrix, [64, 64], [64, 1], [32, 32])
    tiles.store([0, 0], tiles.load([32, 32]))


def test_scratch_memory_is_sized_for_the_grid():
    scratch = named(one(own_descriptor, TensorSpec((64, 64), "float16"), grid=3))["global_scratch"]
    assert scratch.size_bytes == 3 * 128


@triton.jit
def from_tuple(pair, scale):
    tl.store(pair.target, pair.count * scale)


def test_tuples_are_flattened():
    pair = namedtuple("Pair", "target count")(np.zeros(4, np.float32), 7)
    arguments = named(one(from_tuple, pair, 0.5))
    assert (arguments["pair.count"], arguments["scale"]) == (7, 0.5)


def test_clusters_multiply_the_grid():
    launch = one(double, FLOATS, FLOATS, 1024, BLOCK=256, num_ctas=2, grid=(4, 3))
    assert (launch.grid, launch.cluster) == ((8, 3, 1), (2, 1, 1))


def test_an_amd_target_gives_its_listing():
    launch = one(double, FLOATS, FLOATS, 1024, arch="gfx942")
    assert "s_endpgm" in launch.ptx and launch.block == (256, 1, 1)


@triton.jit
def picky(target, SIZE: tl.constexpr, EVEN: tl.constexpr):
    tl.static_assert(SIZE != 16)
    tl.store(target + tl.arange(0, SIZE), EVEN)


def test_an_autotuner_offers_all_that_it_would_time_and_keeps_no_timing(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    configs = [triton.Config({"SIZE": size}) for size in (16, 32, 64, 128)]
    pruning = {"early_config_prune": lambda configs, *args, **meta: configs[:3]}
    kernel = triton.autotune(configs, [], pruning, cache_results=True)(
        triton.heuristics({"EVEN": lambda args: True})(picky)
    )
    compilation = compile_call(kernel, (1,), (FLOATS,), {})
    assert [launch.config["SIZE"] for launch in compilation.launches] == [32, 64]
    assert compilation.skipped == ("picky[SIZE=16, num_warps=4, num_stages=3]: a static assertion fails",)
    assert not kernel.cache and not list(tmp_path.rglob("*.autotune.json"))


@pytest.mark.parametrize(
    ("grid", "args", "meta", "arch", "cause"),
    [
        ((1,), (FLOATS,), {}, "sm_90", "missing 2 required positional arguments: 'target' and 'n'"),
        ((1,), (FLOATS, FLOATS, 4), {"BLOCK": 3}, "sm_90", "power of 2"),
        ((1,), (FLOATS, FLOATS, 4), {"BLOK": 4}, "sm_90", "BLOK"),
        ((0,), (FLOATS, FLOATS, 4), {}, "sm_90", "the grid is empty"),
        ((1, 1, 1, 1), (FLOATS, FLOATS, 4), {}, "sm_90", "one to three dimensions"),
        ((1,), (FLOATS, FLOATS, 4), {"num_warps": 64}, "sm_90", "threads"),
        ((1,), (FLOATS, FLOATS, 4), {}, "sm_61", "unknown architecture 'sm_61'; choose from sm_80"),
    ],
)
def test_a_wrong_call_names_its_cause(grid, args, meta, arch, cause):
    with pytest.raises(InputError, match=re.escape(cause)):
        launches(double, grid, args, meta, arch)


def test_kernels_compiled_ahead_are_seen_when_launched():
    collector, signature = (
        Collector(),
        {"source": "*fp32", "target": "*fp32", "n": "i32", "BLOCK": "constexpr"},
    )
    interceptor = Interceptor(card_for("sm_90"), Pipeline(Cache(None)), collector, Selection())
    with interceptor.installed(all_threads=False):
        warmed = double.warmup(FLOATS, FLOATS, 5, grid=(1,))
        compiled = triton.compile(triton.compiler.ASTSource(double, signature, {"BLOCK": 64}))
        assert not collector.calls
        warmed[2, 1, 1](FLOATS, FLOATS, 70, 64)
        compiled[3, 1, 1](FLOATS, FLOATS, 130, 64)
    made = [call.launch() for call in collector.calls]
    assert [(launch.grid[0], named(launch)["n"]) for launch in made] == [(2, 70), (3, 130)]


@triton.jit
def put(target, value):
    tl.store(target, value)


@triton.jit
def through_loop_and_helper(source, target, counter, n):
    for _ in range(n):
        put(target, tl.load(source))
        target += tl.load(source)
    tl.atomic_add(counter, 1)


@triton.jit
def through_table(table):
    tl.store(tl.load(table).to(tl.pointer_type(tl.int32)), 0)


def test_written_tensors_are_told_from_read_ones():
    class Writes(Listener):
        def start(self, bind, stream=None):
            bound = bind()
            tensors = [tensor for name, tensor in bound.tensors.items() if name in bound.written]
            written[bound.call.kernel] = (tensors, bound.writes_indirectly)

    written, (source, target, counter) = {}, (TensorSpec(4, "int32") for _ in range(3))
    interceptor = Interceptor(card_for("sm_90"), Pipeline(Cache(None)), Writes(), Selection())
    with interceptor.installed(all_threads=False):
        through_loop_and_helper[1,](source, target, counter, 4)
        through_table[1,](TensorSpec(1, "int64"))
    assert written == {"through_loop_and_helper": ([target, counter], False), "through_table": ([], True)}
