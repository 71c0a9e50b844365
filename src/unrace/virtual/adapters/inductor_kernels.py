"""Inductor's Triton kernels, compiled with its own signatures and options. Every candidate is checked."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from importlib import import_module
from typing import Any

import torch

from unrace.plumbing.patching import Patches
from unrace.virtual.adapters.device import Device
from unrace.virtual.adapters.triton_launches import TritonLaunches
from unrace.virtual.shim.fake_devices import CPU, faking

# Dynamo keeps its own references to these, which are torch's real ones if it was imported before the shim.
_DEVICE_QUERIES = (
    "current_device",
    "set_device",
    "device_count",
    "current_stream",
    "synchronize",
    "get_device_properties",
)


def install(
    patches: Patches,
    device: Device,
    in_shim: Callable[[], AbstractContextManager[None]],
) -> None:
    from torch._dynamo import device_interface
    from torch._inductor.runtime import triton_helpers
    from torch._inductor.runtime.hints import DeviceProperties
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner
    from triton.compiler import make_backend
    from triton.compiler.compiler import ASTSource

    from unrace.sources.triton.calls import Bound, Call, bind, fits
    from unrace.sources.triton.configs import plain_config
    from unrace.sources.triton.driver import AbsentDriver
    from unrace.sources.triton.pipeline import Build, Pipeline

    card, listener = device.card, TritonLaunches(device)
    pipeline, backend = Pipeline(device.cache), make_backend(AbsentDriver(card).get_current_target())

    def binder(tuner: Any, config: Any, args: Any) -> tuple[Build, Callable[[], Bound]]:
        kernel, meta = tuner.fn, tuner._create_compile_meta(config)
        source = ASTSource(kernel, meta["signature"], meta["constants"], meta["configs"][0])
        build = pipeline.build(
            source, backend, backend.parse_options(tuner._create_compile_options(config, meta))
        )
        values, grid = tuner._interpret_args_grid(args, config)
        signature = {
            each.name: meta["signature"][each.name] for each in kernel.params if not each.is_constexpr
        }
        labels = plain_config(
            {**config.kwargs, "num_warps": config.num_warps, "num_stages": config.num_stages}
        )
        call = Call(kernel.__name__, kernel.fn.__code__.co_filename, card, build, grid, (), labels)
        return build, partial(bind, call, signature, values, listener.buffers)

    def run(tuner: Any, *args: Any, benchmark_run: bool = False, **_: Any) -> None:
        candidates = [binder(tuner, config, args) for config in tuner.configs]
        for _build, candidate in candidates if benchmark_run or len(candidates) > 1 else ():
            listener.check(candidate)
        if not benchmark_run:
            fitting = (candidate for build, candidate in candidates if fits(build, card))
            listener.start(next(fitting, candidates[0][1]))

    def allocate(shape: Any, strides: Any, dtype: Any) -> Any:
        return torch.empty_strided(shape, strides, dtype=dtype, device="cuda")

    def forget_card() -> None:
        torch._dynamo.reset()
        DeviceProperties.create.cache_clear()
        device_interface.caching_worker_device_properties.pop("cuda", None)
        torch._inductor.utils.clear_caches()
        for remembered in vars(torch.utils._triton).values():
            getattr(remembered, "cache_clear", lambda: None)()

    forget_card()
    patches.callback(forget_card)
    for name in _DEVICE_QUERIES:
        patches.set(device_interface.CudaInterface, name, staticmethod(getattr(torch.cuda, name)))
    patches.set(torch._C._dynamo.guards, "_empty_strided_cuda", allocate)
    patches.set(triton_helpers, "set_driver_to_gpu", lambda: None)
    patches.set(CachingAutotuner, "precompile", lambda *_, **__: None)
    patches.set(CachingAutotuner, "run", run)
    patches.set(
        device_interface.CudaInterface, "get_raw_stream", staticmethod(lambda _: listener.current_stream())
    )
    _try_every_template(patches, in_shim)
    # Flex attention differentiates its score function while it is still being traced.
    flex = import_module("torch._higher_order_ops.flex_attention")
    patches.set(flex, "create_fw_bw_graph", faking(CPU)(flex.create_fw_bw_graph))


def _try_every_template(patches: Patches, in_shim: Callable[[], AbstractContextManager[None]]) -> None:
    """Where max-autotune would time its choices, each is launched once. No made-up time is saved."""
    from torch._inductor.select_algorithm import AlgorithmSelectorCache, TritonTemplateCaller

    def launch_each(
        choices: Any, input_nodes: Any, layout: Any, input_gen_fns: Any, **_: Any
    ) -> dict[Any, float]:
        templates = [choice for choice in choices if isinstance(choice, TritonTemplateCaller)]
        with in_shim():
            tensors = AlgorithmSelectorCache.get_inputs(templates, input_nodes, layout, input_gen_fns)
            inputs, output = tensors.get_benchmark_tensors(False).unpack()
            for template in templates:
                template.bmreq.make_run_fn(*inputs, out=output)()
        return {choice: 1.0 if choice in templates[:1] else 2.0 for choice in choices}

    def look_up(_: Any, choices: Any, op: Any, inputs: Any, benchmark: Any, **__: Any) -> dict[Any, float]:
        return benchmark(choices) if benchmark else {}

    patches.set(AlgorithmSelectorCache, "benchmark_in_current_process", staticmethod(launch_each))
    patches.set(AlgorithmSelectorCache, "lookup", look_up)
    patches.set(AlgorithmSelectorCache, "make_precompile_fn", lambda *_, **__: dict)
