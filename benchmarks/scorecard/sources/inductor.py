"""What `torch.compile` generates for the layers of a language model."""

from collections.abc import Iterator
from functools import partial

from benchmarks.scorecard.corpus import Recipe
from benchmarks.scorecard.recording import backward, recorded, tensor

TOKENS, HIDDEN, VOCABULARY = 4096, 4096, 32000


def layers() -> None:
    import torch
    from torch.nn import functional

    def loss(x, gain, bias, up, down, labels):
        x = functional.layer_norm(x, (HIDDEN,), gain, bias)
        gate, value = (x @ up).chunk(2, -1)
        x = functional.rms_norm(functional.silu(gate) * value, (HIDDEN,), gain)
        return functional.cross_entropy((x @ down).float(), labels)

    shapes = (TOKENS, HIDDEN), (HIDDEN,), (HIDDEN,), (HIDDEN, 2 * HIDDEN), (HIDDEN, VOCABULARY)
    labels = torch.randint(VOCABULARY, (TOKENS,), device="cuda")
    backward(torch.compile(loss)(*(tensor(*shape, grad=True) for shape in shapes), labels))


def sampling() -> None:
    import torch

    def choose(logits, table):
        return (
            logits.softmax(-1).cumsum(-1),
            logits.argmax(-1),
            (table.T + 1).contiguous(),
            table[:, :128].sort(),
        )

    torch.compile(choose)(tensor(64, VOCABULARY, dtype="float32"), tensor(2048, 4096))


def flex(*, causal: bool, queries: int = TOKENS) -> None:
    import torch
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    trains = queries == TOKENS
    mask = create_block_mask(lambda b, h, q, k: q >= k, None, None, TOKENS, TOKENS, "cpu") if causal else None
    q, k, v = (tensor(2, 16, length, 128, grad=trains) for length in (queries, TOKENS, TOKENS))
    result = torch.compile(flex_attention)(q, k, v, block_mask=mask and mask.to("cuda"))
    if trains:
        backward(result)


def tuned_matmul(**options) -> None:
    import torch

    options |= {"max_autotune": True, "test_configs.max_mm_configs": 3}
    torch.compile(lambda a, b: (a @ b).relu(), options=options)(tensor(TOKENS, HIDDEN), tensor(HIDDEN, 8192))


def recipes() -> Iterator[Recipe]:
    for arch in ("sm_80", "sm_90", "sm_100"):
        programs = {
            "flex": partial(flex, causal=False),
            "flex-causal": partial(flex, causal=True),
            "flex-decode": partial(flex, causal=False, queries=1),
            "matmul": partial(tuned_matmul, **{"triton.enable_persistent_tma_matmul": arch != "sm_80"}),
        }
        if arch == "sm_90":
            programs |= {"layers": layers, "sampling": sampling}
        yield from (recorded(name, arch, program) for name, program in programs.items())
