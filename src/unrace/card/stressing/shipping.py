"""Sending a function and its tensors to a child process, Triton kernels and test modules included."""

import importlib.machinery
import io
import marshal
import sys
import types
from typing import Any

from unrace.model.errors import InputError, ToolError


def pack(cargo: object) -> bytes:
    """`cargo`, and a list of every tensor that it reaches, closures included. Views keep their aliasing."""
    try:
        import cloudpickle
        import torch
    except ImportError as error:
        raise ToolError(f"stressing a function needs {error.name}: pip install 'unrace[gpu,torch]'") from None
    tensors: list[Any] = []
    by_value: list[types.ModuleType] = []

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                tensors.append(value)
            elif isinstance(value, types.CodeType):
                # cloudpickle can drop the file name, by which Triton finds a kernel's source.
                return marshal.loads, (marshal.dumps(value),)
            elif isinstance(value, types.FunctionType | type):
                module = sys.modules.get(value.__module__)
                if module and module not in by_value and _is_out_of_reach(module):
                    cloudpickle.register_pickle_by_value(module)
                    by_value.append(module)
            elif (jit := sys.modules.get("triton.runtime.jit")) and isinstance(value, jit.JITCallable):
                return _kernel_recipe(value)
            return super().reducer_override(value)

    pickling = types.ModuleType("cloudpickle")
    pickling.__dict__.update(vars(cloudpickle), Pickler=Pickler)
    stream = io.BytesIO()
    try:
        torch.save((cargo, tensors), stream, pickle_module=pickling, pickle_protocol=4)
    except Exception as error:
        raise InputError(
            f"the function or an argument cannot be sent to the child process ({error}); "
            "make that object inside the function, or in make_inputs"
        ) from None
    finally:
        for module in by_value:
            cloudpickle.unregister_pickle_by_value(module)
    return stream.getvalue()


def start_host(data: bytes) -> object:
    """The child's side of `pack`."""
    import torch

    from unrace.card.stressing.callables import Host

    return Host(*torch.load(io.BytesIO(data), weights_only=False))


def _is_out_of_reach(module: types.ModuleType) -> bool:
    """Whether it was loaded from a file that a fresh interpreter would not find, as pytest can load tests."""
    top = module.__name__.partition(".")[0]
    if top == "__main__" or not getattr(module, "__file__", None):
        return False
    is_rewritten = "@pytest_ar" in vars(module)
    finders = (each for each in sys.meta_path if "pytest" not in type(each).__module__)
    return is_rewritten or not any(_finds(finder, top) for finder in finders)


def _finds(finder: Any, name: str) -> bool:
    spec: importlib.machinery.ModuleSpec | None = getattr(finder, "find_spec", lambda *_: None)(name, None)
    return spec is not None


def _kernel_recipe(kernel: Any) -> Any:
    """A Triton function holds locks and loaded modules, so the child makes its own from the Python one."""
    module = sys.modules.get(kernel.fn.__module__)
    is_importable = module and module.__name__ != "__main__" and not _is_out_of_reach(module)
    name = kernel.fn.__qualname__
    if is_importable and id(getattr(module, name, None)) == id(kernel):
        return getattr, (module, name)
    wanted = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")
    return _rebuilt, (
        type(kernel),
        kernel.fn,
        {name: getattr(kernel, name) for name in wanted if hasattr(kernel, name)},
    )


def _rebuilt(kind: type, function: Any, options: dict[str, Any]) -> Any:
    return kind(function, **options)
