"""From a Triton call on CPU tensors to a launch, and the memory that it runs on."""

import torch

from unrace.executor import DeviceMemory, allocate
from unrace.model.launch import Buffer
from unrace.sources.triton.compile import launches


def prepared(kernel, grid, args, meta, arch):
    (launch,), memory = launches(kernel, grid, args, meta, arch), DeviceMemory()
    for name, value in zip(kernel.arg_names, args, strict=False):
        tensor = getattr(value, "base", value)
        if isinstance(tensor, torch.Tensor):
            memory.add(name, torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).numpy())
    for value in launch.args.values():
        if isinstance(value, Buffer) and value.name not in memory.named:  # Triton's own scratch memory
            memory.add(value.name, allocate(value.size_bytes))
    return launch, memory
