import copy
import io
import re
import resource
import threading
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

from tests.virtual.support import virtual_gpu
from unrace.virtual.reads import NotComputed
from unrace.virtual.shim.machine import Machine


@pytest.fixture
def machine():
    gpu = virtual_gpu("sm_103", limit_seconds=1, trust_reads=True)
    machine = Machine(gpu)
    machine.heard, machine.reads = gpu.observer, gpu.observer.reads
    with torch.random.fork_rng(devices=[]), machine.installed():
        yield machine


def output(machine, *shape, dtype=torch.float32):
    """Of a kernel that was not executed."""
    tensor = torch.empty(shape, device="cuda", dtype=dtype)
    machine.allocation_of(tensor, machine._queues.stream()).was_written("the output of kernel")
    return tensor


def test_device_queries_answer_as_the_card(machine):
    assert torch.cuda.is_available()
    assert torch.cuda.get_device_capability() == (10, 3)
    assert "B300" in torch.cuda.get_device_name(0)
    assert torch.cuda.get_device_properties("cuda:0").multi_processor_count == 148
    assert torch.accelerator.current_accelerator().type == "cuda"


def test_everything_is_put_back():
    before = torch.cuda.is_available, torch.Generator, torch.compile, torch.version.cuda
    with torch.random.fork_rng(devices=[]), Machine(virtual_gpu("sm_80")).installed():
        tensor = torch.ones(2, device="cuda")
    assert (torch.cuda.is_available, torch.Generator, torch.compile, torch.version.cuda) == before
    assert tensor.device.type == "cpu"


ON_DEVICE = {
    "keyword": lambda: torch.ones(3, device="cuda"),
    "index": lambda: torch.ones(3, device=0),
    "object": lambda: torch.tensor([1.0, 1, 1], device=torch.device("cuda", 0)),
    "method": lambda: torch.ones(3).cuda(),
    "to": lambda: torch.ones(3, dtype=torch.int8).to("cuda:0", torch.float32, non_blocking=True),
    "to_index": lambda: torch.ones(3).to(0),
    "to_tensor": lambda: torch.ones(3).to(torch.zeros(1, device="cuda")),
    "type_as": lambda: torch.ones(3).type_as(torch.zeros(1, device="cuda")),
    "like": lambda: torch.ones_like(torch.zeros(3, device="cuda")),
    "new": lambda: torch.zeros(1, device="cuda").new_tensor([1, 1, 1]),
    "as_tensor": lambda: torch.as_tensor(torch.ones(3).numpy(), device="cuda"),
    "pinned": lambda: torch.ones(3, pin_memory=True).pin_memory().cuda(non_blocking=True),
    "view": lambda: torch.ones(2, 3, device="cuda").T[:, 1],
    "deepcopy": lambda: copy.deepcopy(torch.ones(3, device="cuda")),
    "parameter": lambda: torch.nn.LayerNorm(3).to(device="cuda").weight,
    "cast": lambda: torch.ones(3, device="cuda").to(torch.float16),
}


@pytest.mark.parametrize("way", ON_DEVICE)
def test_small_tensors_say_cuda_and_keep_their_values(machine, way):
    tensor = ON_DEVICE[way]()
    assert (tensor.device, tensor.is_cuda, tensor.get_device()) == (torch.device("cuda", 0), True, 0)
    assert tensor.tolist() == [1, 1, 1]
    assert tensor.cpu().device.type == "cpu"
    assert machine.is_known(tensor) and not machine.reads


def test_moving_copies(machine):
    host = torch.zeros(3)
    moved = host.cuda()
    moved += 1
    assert not host.is_cuda and host.sum() == 0
    assert moved.cuda() is moved
    assert not host.copy_(moved).is_cuda


def test_default_device(machine):
    with torch.device("cuda"):
        assert torch.ones(1).is_cuda and not torch.ones(1, device="cpu").is_cuda
        assert torch.nn.Linear(2, 2).weight.is_cuda
    assert not torch.ones(1).is_cuda


def test_large_floats_take_no_memory(machine):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    weights = torch.randn(1 << 17, 1 << 17, device="cuda", dtype=torch.bfloat16)
    product = (weights @ weights.T).float().softmax(-1)
    product.zero_()
    assert product.shape == weights.shape and product.is_cuda and product.data_ptr() % 16 == 0
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 1 << 20
    assert not machine.is_known(product[0, :4]) and not machine.reads
    product[0, 0].item()
    assert "too large to compute" in machine.reads[0]


def test_large_integers_keep_their_values(machine):
    index = torch.arange(1 << 21, device="cuda")
    derived = index[1:] % 7 + 1
    index.zero_()
    assert derived[:8].tolist() == [2, 3, 4, 5, 6, 7, 1, 2]
    assert index.sum().item() == 0 and not machine.reads


READS = {
    "item": lambda tensor: tensor[0].item(),
    "bool": lambda tensor: bool(tensor.sum() > 0),
    "index": lambda tensor: range(tensor[0]),
    "tolist": lambda tensor: (tensor + 1).tolist(),
    "numpy": lambda tensor: tensor.cpu().numpy(),
    "print": str,
    "format": lambda tensor: f"{tensor[0]}",
    "nonzero": torch.nonzero,
    "mask": lambda tensor: torch.ones(4, device="cuda")[tensor > 0],
    "unique": torch.unique,
    "repeat": lambda tensor: torch.ones(4, device="cuda").repeat_interleave(tensor),
    "size": lambda tensor: torch.zeros(tensor[0]),
    "gathered": lambda tensor: torch.tensor([tensor[0], tensor[1]]),
    "copied": lambda tensor: torch.zeros(4, device="cuda").copy_(tensor).tolist(),
    "assigned": lambda tensor: torch.zeros(9, device="cuda").index_fill_(0, tensor, 1).tolist(),
    "out": lambda tensor: torch.add(tensor, 1, out=torch.empty(0, device="cuda", dtype=torch.int64)).tolist(),
    "deepcopy": lambda tensor: copy.deepcopy(tensor).tolist(),
    "saved": lambda tensor: torch.save(tensor, io.BytesIO()),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("way", READS)
def test_reading_an_output_is_noticed(machine, way, mode):
    with mode():
        READS[way](output(machine, 4, dtype=torch.int64))
    assert machine.reads and all(read.endswith("reads the output of kernel") for read in machine.reads)


def test_layout_and_overwriting_are_not_reads(machine):
    tensor = output(machine, 4, dtype=torch.int32)
    assert torch.zeros_like(tensor).tolist() == tensor.new_zeros(4).tolist() == [0] * 4
    tensor[:2] = 1
    assert not machine.is_known(tensor)
    assert tensor.fill_(3).tolist() == [3] * 4 and not machine.reads


def test_contents_are_known_once_written(machine):
    offsets = torch.empty(3, device="cuda", dtype=torch.int64)
    assert not machine.is_known(offsets)
    offsets[0] = 0
    torch.cumsum(torch.tensor([2, 3], device="cuda"), 0, out=offsets[1:])
    assert machine.is_known(offsets) and offsets.tolist() == [0, 2, 5]


@pytest.mark.parametrize("compare", [torch.testing.assert_close, torch.allclose, torch.equal])
def test_no_comparison_with_what_was_not_computed_returns(compare):
    machine = Machine(virtual_gpu("sm_90"))
    with (
        torch.random.fork_rng(devices=[]),
        machine.installed(),
        pytest.raises(NotComputed, match="of kernel"),
    ):
        compare(output(machine, 8), torch.zeros(8, device="cuda"))


def test_a_checkpoint_is_not_overwritten_with_what_was_not_computed(tmp_path):
    machine, path = Machine(virtual_gpu("sm_90")), tmp_path / "weights.pt"
    path.write_text("trained")
    with torch.random.fork_rng(devices=[]), machine.installed(), pytest.raises(NotComputed):
        torch.save({"weight": output(machine, 8)}, path)
    assert path.read_text() == "trained"


def test_untouched_tensors_are_known_and_are_not_data_to_the_kernel(machine):
    def data_bytes():
        return int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10

    before, cache = data_bytes(), torch.zeros(1 << 30, device="cuda")
    cache[5:7] = 3
    assert cache[4:8].tolist() == [0, 3, 3, 0] and not machine.reads
    assert data_bytes() - before < 1 << 30


def test_half_products_are_summed_in_single_precision(machine):
    ones = torch.ones(1, 3000, device="cuda", dtype=torch.bfloat16)
    assert torch.mm(ones, ones.T, out_dtype=torch.float32).item() == 3000
    total = torch.ones(1, 1, device="cuda")
    assert torch.addmm(total, ones, ones.T, out_dtype=torch.float32, out=total).item() == 3001
    assert (ones @ ones.T).dtype == torch.bfloat16


def test_a_graph_does_its_work_when_it_is_replayed(machine):
    given, total, graph = torch.ones(2, device="cuda"), torch.zeros(2, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        doubled = given * 2
        total += doubled
    assert total.tolist() == [0, 0]
    for value in (3, 4):
        given.fill_(value)
        graph.replay()
    assert (doubled.tolist(), total.tolist()) == ([8, 8], [14, 14])


def test_tracers_get_fake_tensors_on_the_device(machine):
    with torch._subclasses.FakeTensorMode():
        assert torch.zeros(4, 4, device="cuda")[1:].device.type == "cuda"


def test_autocast_casts_as_on_cuda(machine):
    matrix = torch.ones(4, 4, device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        product = matrix @ matrix
        assert (product.dtype, product.softmax(-1).dtype) == (torch.bfloat16, torch.float32)
        assert (matrix.cpu() @ matrix.cpu()).dtype == torch.float32


def test_backward_runs_on_the_device(machine):
    seen = []

    class Opaque(torch.autograd.Function):
        @staticmethod
        def forward(context, value):
            return value.clone()

        @staticmethod
        def backward(context, gradient):
            seen.append(gradient.device.type)
            return torch.full(gradient.shape, 5.0, device=gradient.device)

    leaf = torch.ones(4, device="cuda", requires_grad=True)
    Opaque.apply(leaf)[1:].sum().backward()
    assert seen == ["cuda"] and leaf.grad.is_cuda and leaf.grad.tolist() == [5] * 4


@pytest.mark.parametrize("use_reentrant", [True, False])
def test_activations_are_recomputed(machine, use_reentrant):
    leaf = torch.ones(2, device="cuda", requires_grad=True)
    checkpoint(lambda tensor: tensor * tensor, leaf, use_reentrant=use_reentrant).sum().backward()
    assert leaf.grad.tolist() == [2, 2]


def test_training_step(machine):
    model = torch.nn.Sequential(torch.nn.Embedding(4096, 512), torch.nn.LayerNorm(512)).cuda()
    optimiser = torch.optim.AdamW(model.parameters())
    scaler = torch.amp.GradScaler()
    with torch.autocast("cuda"):
        hidden = model(torch.randint(4096, (2, 2, 64), device="cuda"))
        loss = torch.nn.functional.scaled_dot_product_attention(hidden, hidden, hidden, is_causal=True).mean()
    scaler.scale(loss).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimiser.step()
    assert all(parameter.grad.is_cuda and not machine.is_known(parameter) for parameter in model.parameters())


def test_custom_operators_run_their_cuda_code(machine):
    @torch.library.custom_op("unrace_test::fresh", mutates_args=(), device_types="cuda")
    def fresh(like: torch.Tensor) -> torch.Tensor:
        assert like.is_cuda
        return output(machine, *like.shape)

    result = fresh(torch.ones(3, device="cuda"))
    assert result.is_cuda and not machine.is_known(result)


def test_streams_events_graphs_and_generators(machine):
    stream, start, graph = torch.cuda.Stream(), torch.cuda.Event(enable_timing=True), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with (
        torch.cuda.device(0),
        torch.cuda.stream(stream),
        torch.cuda.graph(graph),
        torch.cuda.nvtx.range("step"),
    ):
        start.record()
        drawn = torch.rand(2, device="cuda", generator=torch.Generator(device="cuda").manual_seed(1))
        drawn.record_stream(stream)
    graph.replay()
    torch.cuda.synchronize()
    assert start.elapsed_time(stream.record_event()) > 0
    assert (
        drawn.tolist()
        == torch.rand(2, device="cuda", generator=torch.Generator("cuda").manual_seed(1)).tolist()
    )


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_what_the_cpu_lacks_for_complex_halves_is_computed_wider(machine):
    angles = torch.tensor([1j, -1], device="cuda").to(torch.complex32).angle()
    assert (angles.dtype, angles.tolist(), machine.reads) == (torch.float16, [1.5703125, 3.140625], [])


def test_a_seed_draws_what_it_drew_on_an_h200(machine):
    torch.manual_seed(42)
    x = torch.randn(2, 500, 128, device="cuda", requires_grad=True)
    y = torch.nn.functional.gelu(x, approximate="tanh")
    (gradient,) = torch.autograd.grad(y, x, torch.randn_like(y))
    assert gradient.abs().max().item() == pytest.approx(4.404980, abs=2e-6)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_draws_keep_their_range_and_moments_in_every_layout(machine, dtype):
    torch.manual_seed(0)
    gaps = torch.zeros(60, 2000, dtype=dtype, device="cuda")
    uniform = gaps[:, ::2].T.uniform_(2, 4).double()
    assert (uniform.min() >= 2, uniform.max() < 4, gaps[:, 1::2].any()) == (True, True, False)
    normal = torch.empty(400_000, dtype=dtype, device="cuda").normal_(1, 3).double()
    assert [uniform.mean().item(), normal.mean().item(), normal.std().item()] == pytest.approx(
        [3, 1, 3], abs=0.02
    )
    assert torch.randint(-3, 2, (999,), device="cuda").unique().tolist() == [-3, -2, -1, 0, 1]
    assert torch.randint(-(1 << 40), 0, (999,), device="cuda").double().mean().item() == pytest.approx(
        -(2**39), 0.1
    )


def test_the_device_has_a_generator_of_its_own(machine):
    torch.manual_seed(5)
    first, state, on_host = torch.rand(3, device="cuda"), torch.cuda.get_rng_state(), torch.get_rng_state()
    second = torch.rand(3, device="cuda")
    torch.cuda.set_rng_state(state)
    assert torch.rand(3, device="cuda").tolist() == second.tolist() != first.tolist()
    assert state.view(torch.int64).tolist() == [5, 4] and torch.equal(on_host, torch.get_rng_state())


@pytest.mark.parametrize("operator", ["neg", "square"])  # one with a CPU kernel, and a composite
def test_a_library_can_replace_an_operator_for_cuda(machine, operator):
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl(operator, lambda tensor: torch.full_like(tensor, 7), "CUDA")
        results = [getattr(torch, operator)(torch.zeros(1, device=where)).item() for where in ("cuda", "cpu")]
    assert results == [7, 0] and getattr(torch, operator)(torch.zeros(1, device="cuda")).item() == 0


def test_checkpoints_load_onto_the_device(machine):
    file = io.BytesIO()
    torch.save({"bias": torch.ones(2, device="cuda")}, file)
    file.seek(0)
    bias = torch.load(file, map_location="cuda")["bias"]
    assert bias.is_cuda and bias.tolist() == [1, 1]


def test_other_threads_have_the_device_too(machine):
    made = []
    thread = threading.Thread(target=lambda: made.append(torch.ones(1, device="cuda")))
    thread.start()
    thread.join()
    assert made[0].is_cuda


def test_torch_compile_runs_eagerly_and_says_so(machine):
    add_one = torch.compile(fullgraph=True)(lambda tensor: tensor + 1)
    assert not machine.heard.gaps
    assert add_one(torch.ones(1, device="cuda")).item() == 2
    assert [kernel for kernel, _ in machine.heard.gaps] == ["torch.compile"]


STEPS = [
    lambda tensor: tensor.T,
    lambda tensor: tensor[::2],
    lambda tensor: tensor.contiguous(),
    lambda tensor: tensor.to(torch.bfloat16),
    lambda tensor: tensor + tensor,
    lambda tensor: tensor.sum(0, keepdim=True),
    lambda tensor: torch.cat([tensor, tensor], 1),
    lambda tensor: tensor.clone().mul_(2),
]


@given(st.lists(st.sampled_from(STEPS), max_size=5))
def test_a_skipped_result_has_the_layout_of_a_computed_one(machine, steps):
    real, skipped = torch.ones(5, 6), output(machine, 5, 6)
    for step in steps:
        real, skipped = step(real), step(skipped)
    assert (skipped.shape, skipped.dtype) == (real.shape, real.dtype)
    assert skipped.is_contiguous() == real.is_contiguous()
    assert skipped.is_cuda and not machine.is_known(skipped)
