"""Loads, stores, atomics and fences (PTX ISA 9.7.9 and 9.7.13)."""

from unrace.ir import ops
from unrace.ir.operands import Operand, items_of
from unrace.ir.ops import Order, Scope, StateSpace
from unrace.isa.ptx.declarations import type_bytes
from unrace.isa.ptx.decoding.modifiers import Binder, Modifiers, address

DATA_TYPE = r"[bsu](?:8|16|32|64|128)|b?f16(?:x2)?|f32|f64"
UPDATE = "add|min|max|and|or|xor|inc|dec"
_FRAGMENT_BITS = {"f16": 16, "bf16": 16, "tf32": 32, "f32": 32, "s32": 32, "f64": 64, "s8": 8, "u8": 8}
_FRAGMENT_BITS |= {"s4": 4, "u4": 4, "b1": 1}

_Access = tuple[StateSpace, bool, Order, Scope, str, int, int]


def _access(modifiers: Modifiers, order: Order, scope: Scope) -> _Access:
    """The fields of a MemoryOp before its address."""
    modifiers.cache_hints()
    modifiers.optional("mmio")
    type_name = modifiers.required(DATA_TYPE)
    strength = modifiers.order(order), modifiers.scope(scope)
    return (*modifiers.space(), *strength, type_name, type_bytes(type_name), modifiers.vector())


def load(modifiers: Modifiers, *, uniform: bool = False) -> Binder:
    access = _access(modifiers, Order.WEAK, Scope.SYSTEM)
    non_coherent = modifiers.has("nc") or uniform
    skips_l1 = modifiers.optional("ca|cg|cs|lu|cv") in ("cg", "cv")
    return lambda to, at, _policy=0: ops.Load(*access, address(at), items_of(to), non_coherent, skips_l1)


def store(modifiers: Modifiers) -> Binder:
    if modifiers.has("bulk"):
        modifiers.every("weak|shared::cta")
        return lambda at, size, _zero: ops.Fill(address(at), size)
    if modifiers.has("async") and _counts_on_a_barrier(modifiers):
        return _remote_store(modifiers, None)
    access = _access(modifiers, Order.WEAK, Scope.SYSTEM)
    modifiers.optional("wb|cg|cs|wt")
    return lambda at, values, _policy=0: ops.Store(*access, address(at), items_of(values))


def discard(modifiers: Modifiers) -> Binder:
    """It acts as a weak store of 128 bytes that nothing defines."""
    modifiers.required("L2")
    modifiers.optional("global")
    access = StateSpace.GLOBAL, False, Order.WEAK, Scope.SYSTEM, "b64", 8, 16
    return lambda at, _size: ops.Store(*access, address(at), ("<indeterminate>",) * 16)


def atomic(modifiers: Modifiers) -> Binder:
    access, update = _access(modifiers, Order.RELAXED, Scope.GPU), modifiers.required(UPDATE + "|exch|cas")
    modifiers.optional("noftz")

    def bind(to: Operand, at: Operand, value: Operand, *rest: Operand) -> ops.Op:
        values = items_of(value) + (items_of(rest[0]) if update == "cas" else ())
        return ops.Atomic(*access, address(at), update, values, items_of(to))

    return bind


def reduction(modifiers: Modifiers) -> Binder:
    update = modifiers.required(UPDATE)
    if modifiers.has("async") and _counts_on_a_barrier(modifiers):
        return _remote_store(modifiers, update)
    access = _access(modifiers, Order.RELAXED, Scope.GPU)
    modifiers.optional("noftz")
    return lambda at, values, _policy=0: ops.Atomic(*access, address(at), update, items_of(values))


def _counts_on_a_barrier(modifiers: Modifiers) -> bool:
    """The other asynchronous form is a release to global memory, which is checked as a plain one."""
    return modifiers.has("mbarrier::complete_tx::bytes") or "release" not in modifiers.left


def _remote_store(modifiers: Modifiers, update: str | None) -> Binder:
    *_, type_name, element_bytes, elements = _access(modifiers, Order.WEAK, Scope.CLUSTER)
    return lambda at, values, barrier: ops.RemoteStore(
        True, address(barrier), update, type_name, element_bytes * elements, address(at), items_of(values)
    )


def matrix_transfer(modifiers: Modifiers, *, writes: bool) -> Binder:
    modifiers.every("sync|aligned")
    fields = (
        writes,
        modifiers.space()[0],
        modifiers.required("m8n8|m16n16|m8n16|m16n8"),
        int(modifiers.required("x[124]")[1]),
        modifiers.has("trans"),
        modifiers.every("b16|b8|b8x16|b6x16_p32|b4x16_p64"),
    )
    if writes:
        return lambda at, registers: ops.MatrixTransfer(*fields, address(at), items_of(registers))
    return lambda registers, at: ops.MatrixTransfer(*fields, address(at), items_of(registers))


def fragment_transfer(modifiers: Modifiers, *, writes: bool) -> Binder:
    modifiers.every("sync|aligned")
    matrix, shape, row_major = (
        modifiers.required("[abcd]"),
        modifiers.shape(),
        modifiers.required("row|col") == "row",
    )
    type_name, (m, n, k) = modifiers.required("|".join(_FRAGMENT_BITS)), shape
    lines, length = {"a": (m, k), "b": (k, n)}.get(matrix, (m, n))[:: 1 if row_major else -1]
    fields = writes, modifiers.space()[0], matrix, shape, row_major, type_name, _FRAGMENT_BITS[type_name]

    def bind(first: Operand, second: Operand, stride: Operand = length) -> ops.Op:
        at, registers = (first, second) if writes else (second, first)
        return ops.FragmentTransfer(*fields, lines, length, address(at), items_of(registers), stride)

    return bind


def fence(modifiers: Modifiers, *, is_membar: bool = False) -> Binder:
    """fence and membar."""
    if modifiers.has("proxy"):
        return _proxy_fence(modifiers)
    sequential = bool(modifiers.every("sc|gl")) or is_membar
    order, scope = modifiers.order(Order.ACQ_REL), modifiers.scope(Scope.GPU)
    limits = modifiers.has("mbarrier_init"), modifiers.has("sync_restrict::shared::(?:cta|cluster)")
    return lambda: ops.MemoryFence(order, scope, *limits, sequential)


def _proxy_fence(modifiers: Modifiers) -> Binder:
    proxy = modifiers.required("alias|async|async::generic|tensormap::generic")
    order, scope = modifiers.order(Order.ACQ_REL), modifiers.scope(Scope.GPU)
    if proxy == "alias":
        return ops.Hint  # Buffers that alias are one allocation here.
    if proxy == "tensormap::generic" and order is Order.ACQUIRE:
        return lambda at, _size: ops.TensorMapFence(scope, address(at))
    if proxy == "tensormap::generic":
        return lambda: ops.TensorMapFence(scope)
    is_restricted = modifiers.has("sync_restrict::shared::(?:cta|cluster)")
    if order is Order.ACQUIRE:
        return ops.Hint  # It hands nothing on to the async proxy, and ptxas emits nothing for it.
    space = StateSpace.SHARED if is_restricted else modifiers.space()[0]
    return lambda: ops.AsyncProxyFence(space)
