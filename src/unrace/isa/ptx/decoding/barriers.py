"""Barriers, mbarriers, exchanges within a warp, and control of the launch (PTX ISA 9.7.13)."""

from typing import Any

from unrace.ir import ops
from unrace.ir.operands import Operand, items_of
from unrace.ir.ops import Order, Scope
from unrace.isa.ptx.decoding.modifiers import Binder, Modifiers, address, constant


def barrier(modifiers: Modifiers, *, always_aligned: bool) -> Binder:
    aligned = modifiers.has("aligned") or always_aligned
    if modifiers.has("warp"):
        modifiers.required("sync")
        return ops.WarpBarrier
    if modifiers.has("cluster"):
        arrives, order = modifiers.required("arrive|wait") == "arrive", modifiers.order(Order.RELEASE)
        return lambda: ops.ClusterArrive(order, aligned) if arrives else ops.ClusterWait(aligned)
    modifiers.optional("cta")
    action = modifiers.required("sync|arrive|red")
    if action != "red":
        return lambda number, threads=0: ops.NamedBarrier(action == "sync", aligned, None, number, threads)
    reduction: Any = modifiers.required("popc|and|or")
    modifiers.required("u32|pred")

    def bind(result: Operand, number: Operand, *rest: Operand) -> ops.Op:
        threads, vote = (0, *rest)[-2:]
        return ops.NamedBarrier(True, aligned, reduction, number, threads, vote, result)

    return bind


def mbarrier(modifiers: Modifiers) -> Binder:
    action = modifiers.required(
        "init|inval|arrive|arrive_drop|expect_tx|complete_tx|t(?:ry|est)_wait|pending_count"
    )
    modifiers.required("b64")
    _, peers = modifiers.space()
    if action == "init":
        return lambda at, count: ops.MbarrierInit(peers, address(at), count)
    if action == "inval":
        return lambda at: ops.MbarrierInvalidate(peers, address(at))
    if action == "pending_count":
        return lambda _count, _state: ops.Opaque("pending count")
    scope = modifiers.scope(Scope.CTA)
    if action.endswith("wait"):
        order, by_parity = modifiers.order(Order.ACQUIRE), modifiers.has("parity")
        return lambda result, at, phase, _time=0: ops.MbarrierWait(
            peers, address(at), order, scope, by_parity, phase, result
        )
    if action.endswith("tx"):
        order = modifiers.order(Order.RELAXED)
        if action == "expect_tx":
            return lambda at, size: ops.MbarrierArrive(peers, address(at), order, scope, expects=size)
        return lambda at, size: ops.MbarrierArrive(peers, address(at), order, scope, lands=size)
    order, expects = modifiers.order(Order.RELEASE), modifiers.has("expect_tx")
    flags = action == "arrive_drop", modifiers.has("noComplete")

    def bind(state: Operand, at: Operand, number: Operand = 1) -> ops.Op:
        arrivals, size = (1, number) if expects else (number, 0)
        return ops.MbarrierArrive(peers, address(at), order, scope, arrivals, size, 0, state, *flags)

    return bind


def exchange(modifiers: Modifiers, *, kind: Any, modes: str = "") -> Binder:
    mode, has_mask = modifiers.required(modes) if modes else "", modifiers.has("sync")
    types, operation = modifiers.every("[bsuf]32|b64|pred"), None
    if kind == "reduce":
        operation = ops.Operation(
            modifiers.required("add|min|max|and|or|xor"), types, modifiers.every("abs|NaN")
        )
    if not has_mask:
        return lambda to, *rest: ops.Exchange(kind, mode, operation, items_of(to), rest, None)
    return lambda to, *rest: ops.Exchange(kind, mode, operation, items_of(to), rest[:-1], rest[-1])


def set_registers(modifiers: Modifiers) -> Binder:
    increases = modifiers.required("inc|dec") == "inc"
    modifiers.every("sync|aligned|u32")
    return lambda count: ops.SetRegisters(increases, constant(count))


def grid_dependency(modifiers: Modifiers) -> Binder:
    return ops.GridWait if modifiers.required("wait|launch_dependents") == "wait" else ops.LaunchDependents


def launch_control(modifiers: Modifiers) -> Binder:
    if modifiers.required("try_cancel|query_cancel") == "try_cancel":
        modifiers.every("async|mbarrier::complete_tx::bytes|b128")
        peers, multicasts = modifiers.space()[1], modifiers.has("multicast::cluster::all")
        return lambda at, bar: ops.TryCancel(peers, address(bar), multicasts, address(at))
    query = modifiers.required("is_canceled|get_first_ctaid(?:::[xyz])?")
    modifiers.every("pred|v4|b32|b128")
    axes = () if query == "is_canceled" else ("xyz".index(query[-1]),) if "::" in query else (0, 1, 2)
    return lambda to, answer: ops.QueryCancel(axes, items_of(to), items_of(answer))
