"""Whether this machine has a GPU."""

import os

from unrace.card.driver import open_driver
from unrace.model.errors import ToolError

_AMD_DEVICE = "/dev/kfd"


def has_nvidia_gpu() -> bool:
    try:
        open_driver()
    except ToolError:
        return False
    return True


def has_gpu() -> bool:
    return has_nvidia_gpu() or os.path.exists(_AMD_DEVICE)


def require_gpu(command: str) -> None:
    if not has_gpu():
        require_nvidia_gpu(command)


def require_nvidia_gpu(command: str, remedy: str = "`unrace check` needs none") -> None:
    try:
        open_driver()
    except ToolError as error:
        raise ToolError(f"`unrace {command}` needs a GPU, and {error}; {remedy}") from None
