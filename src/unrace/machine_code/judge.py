"""The whole verdict on a kernel: the interpreter's checks and the machine-code rules together."""

from typing import Literal

from unrace.findings import Gap, Result
from unrace.launch import Launch


def judge(launch: Launch, *, global_memory: Literal["auto", "full", "off"] = "auto") -> Result:
    """Check one launch."""
    from unrace.interpreter.engine import check_launch

    return check_launch(launch, global_memory=global_memory)


def judge_amd(listing: str, kernel: str, arch: str) -> Result:
    """Apply the AMD rules to one kernel of an AMDGCN listing."""
    return Result(kernel, arch, gaps=(Gap("the AMD rules have not been applied"),))


def judge_binary(image: bytes, kernel: str) -> Result:
    """Apply the SASS rules to one kernel of a cubin or fatbin that carries no PTX."""
    return Result(kernel, gaps=(Gap("the kernel has no PTX"),))
