"""Which launches may go to a GPU. A rewrite can bound a loop, but not an instruction that blocks."""

from unrace.checker.launch_check import check_launch
from unrace.ir import ops
from unrace.ir.ops import Op
from unrace.isa.ptx.parser import parse
from unrace.model.errors import InputError
from unrace.model.launch import Launch
from unrace.model.results import Result
from unrace.repair import roles
from unrace.repair.listing import Listing
from unrace.scanner.launches import judge_registers, source_hazards

# After any of these a barrier or an allocation may be left waiting, in some schedule.
_BLOCKING_FAULTS = (
    "hang",
    "barrier-misuse",
    "mixed-barrier-rounds",
    "mbarrier-misuse",
    "tensor-memory-misuse",
)


def require_bounded(launch: Launch, listing: Listing) -> Result:
    """The launch's check. Raises InputError for one that could block for ever."""
    result = check_launch(launch.as_it_would_run(), global_memory="off")
    refusal = f"{listing.kernel.name} was not run, because it could block the GPU for ever"
    for finding in result.findings:
        if finding.code in _BLOCKING_FAULTS:
            where = "".join(f" at {access.file}:{access.line}" for access in finding.accesses[:1])
            raise InputError(f"{refusal}: {finding.code}{where}; `unrace check` shows it with no GPU")
    if result.gaps and (listing.where(_blocks) or _has_loop(listing)):
        raise InputError(f"{refusal}: its check is incomplete ({result.gaps[0].reason})")
    return result


def require_same_registers(listing: Listing, rewritten: str) -> None:
    """A kernel that only ptxas's choices keep from a register hazard can lose that luck to any rewrite."""
    name = listing.kernel.name
    is_at_risk = rewritten != listing.text and source_hazards(listing.module, name)
    if is_at_risk and not judge_registers(listing.module, name).errors:
        for error in judge_registers(parse(rewritten), name).errors:
            raise InputError(
                f"{name} was not run: rewriting it turns its latent-register-hazard into {error.code}, "
                "which this build does not have; repair that first"
            )


def _blocks(op: Op) -> bool:
    takes_a_share = isinstance(op, ops.TensorAllocate) or (isinstance(op, ops.SetRegisters) and op.increases)
    return takes_a_share or isinstance(op, ops.Unknown) or (roles.is_acquire(op) and not roles.is_poll(op))


def _has_loop(listing: Listing) -> bool:
    return any(target <= index for index, targets in listing.targets.items() for target in targets)
