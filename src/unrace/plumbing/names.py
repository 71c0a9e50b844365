"""C++ names, as their authors wrote them."""

import re
from contextlib import suppress

from pycxxfilt import itanium_demangle

_ABI_TAG = re.compile(r"\[abi:\w+\]")  # numba's are a hundred characters long


def demangled(symbol: str) -> str:
    """`void ops::gemm<1>(float*)`; `symbol` itself if it is no mangled name."""
    with suppress(ValueError):
        return _ABI_TAG.sub("", (symbol.startswith("_Z") and itanium_demangle(symbol)) or symbol)
    return symbol


def function_name(symbol: str) -> tuple[str, bool]:
    """`ops::gemm`, with no return type, template arguments or parameters; and whether it is a template."""
    if not symbol.startswith("_Z"):
        return symbol, False
    head = re.match(r"(?:void )?([^<(]*)(<?)", demangled(symbol).replace("(anonymous namespace)::", ""))
    assert head
    return head[1], bool(head[2])
