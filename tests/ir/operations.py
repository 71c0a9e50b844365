from functools import cache

from unrace.isa.ptx.inlining import as_written
from unrace.isa.ptx.parser import parse
from unrace.model.errors import InputError


def decoded(instruction):
    module = parse(f".version 9.1\n.target sm_100a\n.entry k() {{ {instruction}; }}")
    return as_written(module, module.kernels[0]).body[0]


@cache
def operation_of(opcode):
    """With the fewest operands that it takes."""
    for count in range(1, 6):
        try:
            return decoded(f"{opcode} d{', a' * count}").operation
        except InputError:
            continue
    raise AssertionError(opcode)
