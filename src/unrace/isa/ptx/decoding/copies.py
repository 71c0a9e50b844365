"""Asynchronous copies and tensor maps (PTX ISA 9.7.9.25 to 9.7.9.28)."""

from unrace.ir import ops
from unrace.ir.operands import Operand, Vector
from unrace.ir.ops import Queue, Scope, StateSpace
from unrace.isa.ptx.decoding.memory import DATA_TYPE, UPDATE
from unrace.isa.ptx.decoding.modifiers import Binder, Modifiers, Unsupported, address, constant

_MODES = "tile(?:::gather4|::scatter4)?|im2col(?:_no_offs|::w|::w::128)?"
_MAP_FIELDS = (
    "global_(?:address|dim|stride)|rank|box_dim|element_stride|elemtype|interleave_layout"
    "|swizzle_(?:mode|atomicity)|fill_mode"
)


def copy(modifiers: Modifiers) -> Binder:
    modifiers.required("async")
    queue = Queue.BULK if modifiers.has("bulk") else Queue.COPIES
    if modifiers.has("commit_group"):
        return lambda: ops.Commit(queue)
    if modifiers.has("wait_group"):
        awaited = Queue.BULK_READS if queue is Queue.BULK and modifiers.has("read") else queue
        return lambda keep: ops.Drain(awaited, constant(keep))
    if modifiers.has("wait_all"):
        return lambda: ops.Drain(queue, uncommitted=True)
    if queue is Queue.BULK:
        return _bulk_copy(modifiers)
    if modifiers.has("mbarrier"):
        modifiers.every("arrive|b64")
        peers, counts = modifiers.space()[1], modifiers.has("noinc")
        return lambda at: ops.CopyArrive(peers, address(at), counts)
    modifiers.every("c[ag]|shared|shared::cta|global")
    has_policy = modifiers.cache_hints()

    def bind(to: Operand, source: Operand, size: Operand, *rest: Operand) -> ops.Op:
        if size not in (4, 8, 16):
            raise ValueError
        limit = rest[0] if len(rest) > has_policy else None
        return ops.AsyncCopy(address(to), address(source), constant(size), limit)

    return bind


def _bulk_copy(modifiers: Modifiers) -> Binder:
    modifiers.cache_hints()
    modifiers.optional("[1-5]d")
    mode = (modifiers.optional(_MODES) or "tile") if modifiers.has("tensor") else None
    if modifiers.has("prefetch"):
        modifiers.every("L2|global")
        return lambda *_: ops.Hint()
    (to_space, peers), (from_space, _) = modifiers.space(), modifiers.space()
    if not {to_space, from_space} <= {StateSpace.SHARED, StateSpace.GLOBAL}:
        raise Unsupported
    modifiers.every("mbarrier::complete_tx::bytes|bulk_group|noftz")
    reduction = modifiers.required(UPDATE) if modifiers.has("reduce") else None
    fields = (
        to_space,
        from_space,
        peers,
        mode,
        modifiers.is_paired(),
        reduction,
        modifiers.optional(DATA_TYPE),
    )
    multicasts, masks_bytes = modifiers.has("multicast::cluster"), modifiers.has("cp_mask")

    def bind(to: Operand, source: Operand, *others: Operand) -> ops.Op:
        op, rest = ops.BulkCopy(*fields, address(to), address(source)), list(others)
        if mode is None:
            op.size = rest.pop(0)
        if to_space is StateSpace.SHARED:
            op.barrier = address(rest.pop(0))
        if rest and isinstance(rest[0], Vector):
            op.im2col_offsets = rest[0].items
            del rest[0]
        op.multicast = rest[0] if multicasts else None
        op.byte_mask = rest[-1] if masks_bytes else None
        return op

    return bind


def tensor_map(modifiers: Modifiers) -> Binder:
    if modifiers.required("replace|cp_fenceproxy") == "cp_fenceproxy":
        modifiers.every("global|shared::cta|tensormap::generic|release|sync|aligned")
        scope = modifiers.scope(Scope.GPU)
        return lambda to, source, _size: ops.TensorMapPublish(scope, address(to), address(source))
    modifiers.every("tile|b1024|b32|b64")
    space, field = modifiers.space()[0], modifiers.required(_MAP_FIELDS)
    return lambda at, *rest: ops.TensorMapEdit(space, field, address(at), constant((0, *rest)[-2]), rest[-1])
