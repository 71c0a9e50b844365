"""Struct padding holds whatever was on the stack, which would make every launch a new one."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from unrace.ir import ops
from unrace.ir.operands import names_in
from unrace.ir.pointers import PARAM, Pointers
from unrace.isa.ptx.inlining import inlined
from unrace.isa.ptx.parser import parse
from unrace.sources.cuda.images import ptx_name
from unrace.sources.cuda.tensor_maps import MAP_BYTES, TensorMaps


def without_padding(ptx: str, kernel: str, parameter: str, data: bytes, maps: TensorMaps) -> bytes:
    """Zeros in place of the bytes that are neither loaded nor part of a tensor map."""
    if (loaded := _loaded_bytes(ptx, kernel).get(parameter)) is None:
        return data
    kept = loaded.copy()
    for offset in range(0, len(data), 8):
        if maps.find(data[offset : offset + MAP_BYTES]):
            kept[offset : offset + MAP_BYTES] = True
    return (np.frombuffer(data, np.uint8) * kept).tobytes()


@lru_cache(maxsize=64)
def _loaded_bytes(ptx: str, kernel: str) -> dict[str, NDArray[np.bool_]]:
    """For each struct that is only loaded from at constant offsets."""
    module = parse(ptx, ptx_name(ptx))
    program = inlined(module, module.functions[kernel])
    pointers = Pointers(program)
    loaded = {each.name: np.zeros(each.size_bytes, bool) for each in program.params if each.is_array}
    for _, store in program.find(ops.Store):
        if any(PARAM in pointers.roots(name) for value in store.values for name in names_in(value)):
            return {}
    for _, load in program.find(ops.Load):
        address = load.address
        if (place := pointers.parameter_place(address)) and place[0] in loaded:
            loaded[place[0]][place[1] : place[1] + load.size_bytes] = True
        elif PARAM in (roots := pointers.roots(address.base)):
            loaded = {name: mask for name, mask in loaded.items() if (name, 0) not in roots}
    return loaded
