"""`torch.compile` (torch 2.13): Inductor writes its CUDA kernels, and its wrapper calls them on CPU tensors.

Tracing happens outside the shim, on fake CUDA tensors. Autograd refuses those in a build with no CUDA, so
there a graph that needs gradients is differentiated as a CPU graph and moved back. A function that does not
trace as one graph runs eagerly, and is reported unless it leaves Inductor nothing to compile.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import takewhile
from traceback import walk_stack
from types import FrameType
from typing import Any

import torch
from torch.overrides import _get_current_function_mode_stack, _pop_mode_temporarily
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from unrace.plumbing.patching import Patches
from unrace.streams.torch_operators import tensors_in
from unrace.virtual.adapters import inductor_kernels
from unrace.virtual.adapters.device import Device
from unrace.virtual.shim.autocast import AutocastMode
from unrace.virtual.shim.fake_devices import CPU, CUDA, faking, has_runtime, idle_device_guard, move_to_cuda
from unrace.virtual.shim.storages import state_of

_SETTINGS = {
    "compile_threads": 1,
    "fx_graph_cache": False,
    "autotune_local_cache": False,
    "autotune_in_subproc": False,
    "autotune_num_choices_displayed": 0,
    "max_autotune_report_choices_stats": False,
    "triton.cudagraphs": False,
    "joint_graph_constant_folding": False,  # It computes on the device.
    # These are decided by timing.
    "shape_padding": False,
    "benchmark_epilogue_fusion": False,
    "coordinate_descent_tuning": False,
}


def install(patches: Patches, device: Device) -> None:
    patches.set(torch, "compile", _Compiler(patches, device))


class _TraceableWork(TorchDispatchMode):
    """Notices work on the device that `caller` reaches outside `torch.compiler.disable`. A view is none."""

    def __init__(self, caller: FrameType) -> None:
        super().__init__()
        self._caller, self.was_seen = caller, False
        self._disabled = torch.compiler.disable(lambda: None).__code__

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True would put every operator under a `disable` of its own.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not (self.was_seen or func.is_view) and any(_on_device((args, result))):
            frames = takewhile(
                lambda frame: frame is not self._caller, (each for each, _ in walk_stack(sys._getframe()))
            )
            self.was_seen = all(frame.f_code is not self._disabled for frame in frames)
        return result


def _on_device(values: Any) -> list[bool]:
    with torch._C.DisableTorchFunction():
        return [state_of(each).on_device for each in tensors_in(values)]


class _Compiler:
    def __init__(self, patches: Patches, device: Device) -> None:
        self._device = device
        # Importing Inductor takes seconds, so that waits for the first call.
        self._install = functools.cache(lambda: inductor_kernels.install(patches, device, self._in_shim))
        self._function_modes: list[Any] = []
        self._dispatch_modes: list[Any] = []

    def __call__(
        self, model: Any = None, *, backend: Any = "inductor", disable: bool = False, **options: Any
    ) -> Any:
        if model is None:
            return functools.partial(self, backend=backend, disable=disable, **options)
        if disable or backend != "inductor" or torch.compiler.is_compiling():
            return model
        if isinstance(model, type):  # torch compiles the calls of its instances, and leaves it a class.
            method = "forward" if issubclass(model, torch.nn.Module) else "__call__"
            setattr(model, method, self(getattr(model, method), **options))
            return model
        if not isinstance(model, torch.nn.Module):
            return functools.wraps(model)(
                self._compiled(model, getattr(model, "__qualname__", "a callable"), **options)
            )
        model.forward = self._compiled(model.forward, type(model).__name__, **options)
        return model

    def _compiled(
        self,
        function: Any,
        name: str,
        mode: str | None = None,
        options: Any = None,
        dynamic: Any = None,
        **_: Any,
    ) -> Callable[..., Any]:
        started = []

        def backend(graph: Any, inputs: list[Any]) -> Callable[..., Any]:
            settings = {
                **torch._inductor.list_mode_options(mode or "default"),
                **(options or {}),
                **_SETTINGS,
            }
            run = _lower(graph, inputs, settings)

            def run_in_shim(*args: Any) -> Any:
                started.append(True)
                with self._in_shim():
                    return run(*args)

            return run_in_shim

        @functools.cache
        def traced() -> Any:
            self._install()
            return torch._dynamo.optimize(backend, nopython=True, dynamic=dynamic)(function)

        def call(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return function(*args, **kwargs)
            places = _on_device((args, kwargs))
            if places and not any(places):  # Tracing would take them for the device's.
                return self._eagerly(
                    functools.partial(function, *args, **kwargs),
                    f"{name} ran eagerly, as its inputs are on the host",
                )
            started.clear()
            try:
                with self._outside_shim(), idle_device_guard(), faking(CUDA):
                    return traced()(*args, **kwargs)
            except Exception as error:
                if started:
                    raise
                cause = str(getattr(error, "inner_exception", error)).strip().partition("\n")[0][:200]
                is_graph_break = isinstance(error, torch._dynamo.exc.Unsupported)
            problem = f"{name} ran eagerly, as it did not compile: {cause}"
            return self._eagerly(
                functools.partial(function, *args, **kwargs), problem, may_be_whole=is_graph_break
            )

        return call

    def _eagerly(self, call: Callable[[], Any], problem: str, *, may_be_whole: bool = True) -> Any:
        work = _TraceableWork(sys._getframe())
        try:
            with work:
                return call()
        finally:
            if work.was_seen or not may_be_whole:
                self._device.on_unchecked("torch.compile", problem)

    @contextmanager
    def _outside_shim(self) -> Iterator[None]:
        with ExitStack() as stack:
            self._function_modes = _get_current_function_mode_stack()
            for _ in self._function_modes:
                stack.enter_context(_pop_mode_temporarily())
            self._dispatch_modes = stack.enter_context(_disable_current_modes())
            yield

    @contextmanager
    def _in_shim(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(_disable_current_modes())
            for mode in (*self._function_modes, *reversed(self._dispatch_modes)):
                stack.enter_context(mode)
            yield


def _lower(graph: Any, inputs: list[Any], settings: dict[str, Any]) -> Callable[..., Any]:
    from torch._functorch import config as autograd_config
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    def generate(graph: Any, inputs: Any, **options: Any) -> Any:
        with faking(CUDA):
            move_to_cuda(graph, inputs)
            return compile_fx_inner(graph, inputs, **options)

    differentiates = torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in inputs)
    on_cpu = differentiates and not has_runtime()
    with (
        autograd_config.patch(force_non_lazy_backward_lowering=True, enable_autograd_cache=False),
        faking(CPU if on_cpu else CUDA),
        AutocastMode() if on_cpu else nullcontext(),
    ):
        return compile_fx(graph, inputs, inner_compile=generate, config_patches=settings)
