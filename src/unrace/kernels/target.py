"""The GPU that a call is planned for."""

import os
from dataclasses import dataclass
from functools import cache

import torch

from unrace.kernels.hook import current_diversion
from unrace.model.errors import InputError

INTERPRETER = "interpreter"


@dataclass(frozen=True)
class Target:
    arch: str
    sm_count: int

    @property
    def is_amd(self) -> bool:
        return self.arch.startswith("gfx")

    @property
    def is_tuned(self) -> bool:
        """Whether the Hopper kernels serve it. Otherwise the portable ones do."""
        return self.capability == 90 and os.environ.get("UNRACE_PORTABLE_KERNELS") != "1"

    @property
    def capability(self) -> int:
        """90 for sm_90; 0 for what is not an NVIDIA GPU."""
        return int(self.arch[3:].rstrip("af")) if self.arch.startswith("sm_") else 0

    def require_fp8(self) -> None:
        if 0 < self.capability < 89 or (self.is_amd and self.arch != "gfx950"):
            raise InputError(
                f"{self.arch} has no float8_e4m3fn arithmetic; it needs sm_89 or later, or gfx950"
            )


def target_of(device: torch.device) -> Target:
    if diversion := current_diversion():
        target = Target(diversion.arch, diversion.sm_count)
    elif device.type == "cuda":
        target = _installed(device.index)
    elif device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1":
        target = Target(INTERPRETER, 1)
    else:
        raise InputError(f"the tensors must be on a GPU, not on {device}")
    if 0 < target.capability < 80:
        raise InputError(f"the kernels need sm_80 or later, not {target.arch}")
    return target


@cache
def _installed(index: int) -> Target:
    card = torch.cuda.get_device_properties(index)
    arch = card.gcnArchName.partition(":")[0] if torch.version.hip else f"sm_{card.major}{card.minor}"
    return Target(arch, card.multi_processor_count)
