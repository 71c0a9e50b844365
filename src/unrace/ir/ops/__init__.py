"""Decoded instructions. A decoder for each instruction set makes these, and nothing else reads an opcode."""

from unrace.ir.ops.barriers import *  # noqa: F403
from unrace.ir.ops.base import *  # noqa: F403
from unrace.ir.ops.copies import *  # noqa: F403
from unrace.ir.ops.memory import *  # noqa: F403
from unrace.ir.ops.tensor_cores import *  # noqa: F403
from unrace.ir.ops.waves import *  # noqa: F403
