"""mma, wmma, wgmma and tcgen05 (PTX ISA 9.7.14 to 9.7.16)."""

from unrace.ir import ops
from unrace.ir.operands import Address, Operand, Vector, items_of
from unrace.ir.ops import Queue
from unrace.isa.ptx.decoding.memory import fragment_transfer
from unrace.isa.ptx.decoding.modifiers import Binder, Modifiers, address, constant

_MATRIX_TYPE = r"f16|bf16|tf32|f32|f64|[su][48]|s32|b1|e4m3|e5m2|e3m2|e2m3|e2m1|ue8m0|ue4m3"
_KIND = "kind::(?:f16|tf32|f8f6f4|i8|mxf8f6f4|mxf4|mxf4nvf4)"
_SCALING = "block_scale|scale_vec::[124]X|block16|block32"


def warp_mma(modifiers: Modifiers, *, is_wmma: bool = False) -> Binder:
    modifiers.every("sync|aligned")
    fields = (
        is_wmma,
        modifiers.shape(),
        modifiers.every(_MATRIX_TYPE),
        modifiers.every("row|col"),
        modifiers.has("sp|sp::ordered_metadata"),
        modifiers.every(f"satfinite|r[nzmp]|xor|and|popc|{_KIND}|{_SCALING}"),
    )
    return lambda d, a, b, c, *extras: ops.WarpMma(
        *fields, items_of(d), items_of(a), items_of(b), items_of(c), extras
    )


def wmma(modifiers: Modifiers) -> Binder:
    action = modifiers.required("load|store|mma")
    if action == "mma":
        return warp_mma(modifiers, is_wmma=True)
    return fragment_transfer(modifiers, writes=action == "store")


def transpose(modifiers: Modifiers) -> Binder:
    modifiers.every("sync|aligned|m8n8|trans|b16")
    return ops.Transpose


def wgmma(modifiers: Modifiers) -> Binder:
    modifiers.every("sync|aligned")
    action = modifiers.required("fence|commit_group|wait_group|mma_async")
    if action == "fence":
        return ops.WarpgroupFence
    if action == "commit_group":
        return lambda: ops.Commit(Queue.WGMMA)
    if action == "wait_group":
        return lambda keep: ops.Drain(Queue.WGMMA, constant(keep))
    shape, types, sparse = modifiers.shape(), modifiers.every(_MATRIX_TYPE), modifiers.has("sp")
    element_bytes = {"f16": 2, "bf16": 2, "tf32": 4}.get(types[-1], 1)
    fields = shape, types, element_bytes, modifiers.every("satfinite|and|popc")

    def bind(d: Operand, a: Operand, b: Operand, *rest: Operand) -> ops.Op:
        sparsity, (accumulates, *immediates) = rest[: 2 * sparse], rest[2 * sparse :]
        a_flag, b_flag = (0, 0, *immediates[2:])[-2:]
        signs, transposed = tuple(immediates[:2]), (bool(a_flag), bool(b_flag))
        return ops.WarpgroupMma(*fields, items_of(d), a, b, sparsity, accumulates, signs, transposed)

    return bind


def tcgen05(modifiers: Modifiers) -> Binder:
    modifiers.every("sync|aligned|b32|b64")
    action = modifiers.required(
        "alloc|dealloc|relinquish_alloc_permit|ld|st|wait::(?:ld|st)|mma|cp|shift|commit"
        "|fence::(?:before|after)_thread_sync"
    )
    paired = modifiers.is_paired()
    if action == "alloc":
        modifiers.space()
        return lambda at, columns: ops.TensorAllocate(paired, address(at), columns)
    if action == "dealloc":
        return lambda at, columns: ops.TensorFree(paired, at, columns)
    if action in ("ld", "st"):
        return _tensor_transfer(modifiers, writes=action == "st")
    if action == "mma":
        return _tensor_mma(modifiers, paired)
    if action == "cp":
        shape = modifiers.required("128x256b|4x256b|128x128b|64x128b|32x128b")
        fields = (
            shape,
            modifiers.optional("warpx2::02_13|warpx2::01_23|warpx4"),
            modifiers.every(r"b[468]x16\w*"),
        )
        return lambda at, descriptor: ops.TensorCopy(paired, *fields, address(at), descriptor)
    if action == "shift":
        modifiers.required("down")
        return lambda at: ops.TensorShift(paired, address(at))
    if action == "commit":
        modifiers.required("mbarrier::arrive::one")
        peers, multicasts = modifiers.space()[1], modifiers.has("multicast::cluster")
        return lambda at, *mask: ops.TensorCommit(peers, address(at), mask[0] if multicasts else None)
    if action.startswith("wait"):
        queue = Queue.TENSOR_LOADS if action == "wait::ld" else Queue.TENSOR_STORES
        return lambda: ops.Drain(queue, uncommitted=True)
    # The thread-sync fences leave no machine instruction, and CUTLASS does without them.
    return ops.Hint if action.startswith("fence") else ops.TensorRelinquish


def _tensor_transfer(modifiers: Modifiers, *, writes: bool) -> Binder:
    shape = modifiers.required("32x32b|16x64b|16x128b|16x256b|16x32bx2")
    repeats, packed = int(modifiers.required(r"x\d+")[1:]), modifiers.has("(?:un)?pack::16b")
    reduction = modifiers.every("min|max|abs|NaN|[fsu]32") if modifiers.has("red") else ()

    def bind(*operands: Operand) -> ops.Op:
        place = next(at for at, operand in enumerate(operands) if isinstance(operand, Address))
        half = constant(operands[place + 1]) if shape == "16x32bx2" else None
        moved = operands[-1:] if writes else operands[:place]
        registers = tuple(item for operand in moved for item in items_of(operand))
        return ops.TensorTransfer(
            writes, shape, repeats, packed, reduction, address(operands[place]), registers, half
        )

    return bind


def _tensor_mma(modifiers: Modifiers, paired: bool) -> Binder:
    kind, sparse = modifiers.required(_KIND).removeprefix("kind::"), modifiers.has("sp")
    stationary, others = modifiers.has("ws"), modifiers.every(rf"{_SCALING}|ashift|collector::[\w:]+")

    def bind(d: Operand, a: Operand, b: Operand, *operands: Operand) -> ops.Op:
        rest = list(operands)
        metadata = address(rest.pop(0)) if sparse else None
        descriptor = rest.pop(0)
        scales = (address(rest.pop(0)), address(rest.pop(0))) if "block_scale" in others else ()
        disabled = items_of(rest.pop(0)) if isinstance(rest[0], Vector) else ()
        fields = address(d), a, b, metadata, descriptor, scales, disabled, rest[0], tuple(rest[1:])
        return ops.TensorMma(paired, kind, stationary, others, *fields)

    return bind
