"""New tensors for the kernels to write."""

import math
from collections.abc import Callable
from functools import partial

import torch

from unrace.kernels.hook import current_diversion


def allocator(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Callable[[], torch.Tensor]:
    """Makes contiguous tensors. On the current GPU it skips torch's dispatcher, which halves the time."""
    plain = partial(torch.empty(0, dtype=dtype, device=device).new_empty, *shape)
    if current_diversion() or device.type != "cuda" or 0 in shape:
        return plain
    strides = tuple(math.prod(shape[index + 1 :]) for index in range(len(shape)))
    quick = partial(torch._C._dynamo.guards._empty_strided_cuda, shape, strides, dtype)
    if torch.cuda.device_count() == 1:
        return quick
    current_device, index = torch._C._cuda_getDevice, device.index
    return lambda: quick() if current_device() == index else plain()
