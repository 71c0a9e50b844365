"""A Triton driver that answers as a card would."""

from collections.abc import Callable, Sequence
from typing import Any

from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from unrace.model.cards import Card
from unrace.sources.triton.listening import Listener


def active_card() -> Card:
    """The card that Triton would launch on now."""
    target, device = driver.active.get_current_target(), driver.active.get_current_device()
    properties = driver.active.utils.get_device_properties(device)
    is_amd = target.backend == "hip"
    arch = target.arch.partition(":")[0] if is_amd else f"sm_{target.arch}"
    capability = (9, 4) if is_amd else divmod(target.arch, 10)
    return Card(
        arch, arch, capability, properties["multiprocessor_count"], properties["max_shared_mem"], 0, 0
    )


class AbsentDriver:
    def __init__(self, card: Card, listener: Listener | None = None) -> None:
        self._card, self._listener = card, listener or Listener()
        self.utils = self

    def get_current_target(self) -> GPUTarget:
        card = self._card
        if card.is_amd:
            return GPUTarget("hip", card.arch, card.warp_size)
        return GPUTarget("cuda", 10 * card.capability[0] + card.capability[1], card.warp_size)

    def get_device_properties(self, device: Any = 0) -> dict[str, int]:
        return {
            "max_shared_mem": self._card.smem_bytes,
            "max_num_regs": 65536,
            "multiprocessor_count": self._card.sm_count,
            "warpSize": self._card.warp_size,
            "max_threads_per_sm": self._card.threads_per_sm,
            # Only performance models read these three.
            "sm_clock_rate": 1_980_000,
            "mem_clock_rate": 2_619_000,
            "mem_bus_width": 5120,
        }

    def get_device_capability(self, device: Any = 0) -> tuple[int, int]:
        return self._card.capability

    def get_current_device(self) -> int:
        return 0

    def set_current_device(self, device: Any) -> None:
        """There is one device."""

    def set_printf_fifo_size(self, size_bytes: int) -> None:
        """What kernels print is not held back."""

    def get_current_stream(self, device: Any = 0) -> int:
        return self._listener.current_stream()

    def pretend_to_time(
        self, fn: Callable[[], Any], *_: Any, quantiles: Sequence[float] | None = None, **options: Any
    ) -> Any:
        """Stands for `do_bench`: one call is enough to see the launches."""
        fn()
        count = len(quantiles or ())
        times = [self._listener.timing() for _ in range(count or 1)]
        return times if count > 1 or options.get("return_mode") == "all" else times[0]

    def get_benchmarker(self) -> Callable[..., Any]:
        return self.pretend_to_time

    def get_active_torch_device(self) -> Any:
        import torch

        return torch.device("cuda", 0)

    def get_device_interface(self) -> Any:
        import torch

        return torch.cuda

    def get_empty_cache_for_benchmark(self) -> None:
        """There is no L2 cache to flush."""

    def clear_cache(self, cache: None) -> None:
        """There is no L2 cache to flush."""
