"""What each arithmetic operation computes. The check and the execution both use these functions."""

from functools import cache

from unrace.ir.arithmetic.bit_fields import bit_function
from unrace.ir.arithmetic.comparisons import classification, comparison, selection
from unrace.ir.arithmetic.conversions import conversion
from unrace.ir.arithmetic.floats import float_function
from unrace.ir.arithmetic.formats import FORMATS
from unrace.ir.arithmetic.integers import integer_function
from unrace.ir.arithmetic.lanes import LaneFunction
from unrace.ir.arithmetic.video import video_function
from unrace.ir.ops import Operation

# These depend on where a driver puts each state space, so each driver has its own.
ON_ADDRESSES = frozenset(("cvta", "isspacep", "mapa", "getctarank"))
_BY_NAME = {
    "cvt": conversion,
    "testp": classification,
    **dict.fromkeys(("set", "setp"), comparison),
    **dict.fromkeys(("selp", "slct"), selection),
    **dict.fromkeys(("and", "or", "xor", "not", "cnot", "lop3", "shl", "shr", "shf", "prmt"), bit_function),
    **dict.fromkeys(("popc", "clz", "bfind", "brev", "bfe", "bfi", "bmsk", "szext", "fns"), bit_function),
}


@cache
def lane_function(operation: Operation) -> LaneFunction | None:
    """None if the operation has no definition here. Call it with NumPy's floating-point errors ignored."""
    if operation.name in ON_ADDRESSES:
        return None
    if operation.name in _BY_NAME:
        return _BY_NAME[operation.name](operation)
    if operation.name.startswith("v"):
        return video_function(operation)
    is_float = operation.types[0].removesuffix("x2") in FORMATS
    return float_function(operation) if is_float else integer_function(operation)
