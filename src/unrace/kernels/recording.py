"""The launches that the operations would make on a GPU that need not be there."""

from collections.abc import Iterator
from contextlib import contextmanager

from unrace.kernels.hook import diverting
from unrace.model.cards import DEFAULT_ARCH, card_for
from unrace.model.launch import Launch


@contextmanager
def record(arch: str = DEFAULT_ARCH, *, sm_count: int | None = None) -> Iterator[list[Launch]]:
    """Collect the launches of the operations called inside, for `unrace.check`. Nothing is computed.

    Tensors may be on any one device. On `meta` they take no memory.
    """
    card = card_for(arch)
    launches: list[Launch] = []
    with diverting(
        lambda launch, _: launches.append(launch), card.arch, sm_count or card.sm_count, takes_triton=True
    ):
        yield launches
