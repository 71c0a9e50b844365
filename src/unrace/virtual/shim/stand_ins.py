"""`torch.cuda` as it would answer on one card."""

import uuid
from collections import defaultdict
from collections.abc import Callable
from types import FunctionType, SimpleNamespace
from typing import Any

import torch

from unrace.model.cards import Card
from unrace.plumbing.patching import Patches
from unrace.virtual.gpu import Gpu
from unrace.virtual.shim import generators, streams

_DO_NOTHING = (
    *("init", "_lazy_init", "_lazy_call", "_sleep", "set_device", "empty_cache"),
    *("reset_peak_memory_stats", "reset_accumulated_memory_stats", "reset_max_memory_allocated"),
    *("set_per_process_memory_fraction", "set_sync_debug_mode", "ipc_collect", "graph_pool_handle"),
    "set_device_index",
)
_ANSWER_ZERO = (
    *("current_device", "current_device_index", "_exchange_device", "_maybe_exchange_device"),
    *("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved"),
)


def _answer(value: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


def _own_copy(member: Any) -> Any:
    """Dynamo keys its rules by function, so no two names may share one."""
    return (lambda *args, **kwargs: member(*args, **kwargs)) if isinstance(member, FunctionType) else member


class _Inert:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """Takes whatever the real class takes."""

    def __enter__(self) -> Any:
        return self

    __exit__ = _answer(None)


def install(patches: Patches, gpu: Gpu, generator: generators.DeviceGenerator) -> None:
    card = gpu.card
    properties = _properties(card)
    members = {
        **{name: _answer(None) for name in _DO_NOTHING},
        **{name: _answer(0) for name in _ANSWER_ZERO},
        **{name: _answer(True) for name in ("is_available", "is_initialized", "is_bf16_supported")},
        **streams.members(gpu.queues),
        **{name: type(name, (_Inert,), {}) for name in ("device", "device_of", "device_index")},
        "current_accelerator": _answer(torch.device("cuda")),
        "device_count": _answer(1),
        "get_device_properties": _answer(properties),
        "get_device_name": _answer(card.name),
        "get_arch_list": _answer([card.arch]),
        "mem_get_info": _answer((card.memory_bytes, card.memory_bytes)),
        "memory_stats": lambda *args, **kwargs: defaultdict(int),
        "memory_summary": _answer(""),
        **generators.members(generator),
    }
    for module in (
        torch.cuda,
        torch.cuda.memory,
        torch.cuda.random,
        torch.cuda.streams,
        torch.cuda.graphs,
        torch.accelerator,
    ):
        for name in members.keys() & vars(module).keys():
            patches.set(module, name, _own_copy(members[name]))
    patches.set(torch.cuda, "get_device_capability", _answer(card.capability))
    patches.set(torch.cuda.nvtx, "_nvtx", _Silent())
    patches.set(torch._C, "_cuda_getCurrentRawStream", lambda device=0: gpu.queues.current.handle)
    patches.set(torch, "Stream", streams.for_any_device(torch.Stream, streams.Stream))
    patches.set(torch, "Event", streams.for_any_device(torch.Event, streams.Event))
    patches.set(torch, "Generator", generators.Generator)
    patches.set(torch.version, "hip", "7.0.0" if card.is_amd else None)
    patches.set(torch.version, "cuda", None if card.is_amd else torch.version.cuda or "13.0")


class _Silent:
    def __getattr__(self, name: str) -> Callable[..., int]:
        return _answer(0)


def _properties(card: Card) -> SimpleNamespace:
    return SimpleNamespace(
        name=card.name,
        major=card.capability[0],
        minor=card.capability[1],
        gcnArchName=card.arch if card.is_amd else card.name,
        multi_processor_count=card.sm_count,
        total_memory=card.memory_bytes,
        shared_memory_per_block=card.smem_bytes if card.is_amd else 48 << 10,
        shared_memory_per_block_optin=card.smem_bytes,
        shared_memory_per_multiprocessor=card.smem_bytes + (0 if card.is_amd else 1 << 10),
        max_threads_per_multi_processor=card.threads_per_sm,
        max_threads_per_block=1024,
        regs_per_multiprocessor=65536,
        warp_size=card.warp_size,
        L2_cache_size=card.l2_bytes,
        is_integrated=0,
        is_multi_gpu_board=0,
        uuid=uuid.UUID(int=0),
    )
