"""Inductor's Triton kernels, compiled with its own signatures and options. Every candidate is launched."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from importlib import import_module
from types import FunctionType
from typing import Any

import torch

from unrace.plumbing.patching import Patches
from unrace.sources.tensors import Buffers
from unrace.sources.triton import arguments as triton_arguments
from unrace.virtual.adapters.device import Device
from unrace.virtual.adapters.fake_devices import CPU, faking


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

    from unrace.sources.triton.calls import Call
    from unrace.sources.triton.configs import plain_config
    from unrace.sources.triton.driver import AbsentDriver
    from unrace.sources.triton.pipeline import Pipeline

    card, listener = device.card, device.listener
    pipeline, backend = Pipeline(device.cache), make_backend(AbsentDriver(card).get_current_target())

    def run(tuner: Any, *args: Any, benchmark_run: bool = False, **_: Any) -> None:
        kernel, written = tuner.fn, []
        is_candidate = benchmark_run or len(tuner.configs) > 1
        for config in tuner.configs:
            meta = tuner._create_compile_meta(config)
            source = ASTSource(kernel, meta["signature"], meta["constants"], meta["configs"][0])
            build = pipeline.build(
                source, backend, backend.parse_options(tuner._create_compile_options(config, meta))
            )
            values, grid = tuner._interpret_args_grid(args, config)
            signature = {
                each.name: meta["signature"][each.name] for each in kernel.params if not each.is_constexpr
            }
            arguments = triton_arguments.record(signature, values, Buffers(listener.is_known))
            labels = plain_config(
                {**config.kwargs, "num_warps": config.num_warps, "num_stages": config.num_stages}
            )
            file = kernel.fn.__code__.co_filename
            listener.called(Call(kernel.__name__, file, card, build, grid, arguments, labels, is_candidate))
            tensors = triton_arguments.tensors(signature, values)
            written += [tensors[index] for index in build.writes.tensors] if build.writes else tensors
        listener.wrote(kernel.__name__, written, indirect=False)

    def allocate(shape: Any, strides: Any, dtype: Any) -> Any:
        return torch.empty_strided(shape, strides, dtype=dtype, device="cuda")

    def forget_card() -> None:
        torch._dynamo.reset()
        DeviceProperties.create.cache_clear()
        device_interface.caching_worker_device_properties.pop("cuda", None)
        torch._inductor.utils.clear_caches()
        for remembered in vars(torch.utils._triton).values():
            getattr(remembered, "cache_clear", lambda: None)()

    _tell_stand_ins_apart(patches)
    forget_card()
    patches.callback(forget_card)
    for name in ("current_device", "set_device", "device_count", "current_stream", "synchronize"):
        patches.set(device_interface.CudaInterface, name, staticmethod(getattr(torch.cuda, name)))
    patches.set(torch._C._dynamo.guards, "_empty_strided_cuda", allocate)
    patches.set(triton_helpers, "set_driver_to_gpu", lambda: None)
    patches.set(CachingAutotuner, "precompile", lambda *_, **__: None)
    patches.set(CachingAutotuner, "run", run)
    patches.set(device_interface.CudaInterface, "get_raw_stream", staticmethod(lambda _: 0))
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


def _tell_stand_ins_apart(patches: Patches) -> None:
    """Dynamo keys its handlers by function, and the shim gives one function many names."""
    for module in (torch.cuda, torch.accelerator):
        for name, member in list(vars(module).items()):
            if isinstance(member, FunctionType) and member.__name__ == "<lambda>":
                patches.set(
                    module,
                    name,
                    FunctionType(member.__code__, member.__globals__, name, None, member.__closure__),
                )
