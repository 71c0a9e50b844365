"""`stress` for a launch: the same PTX and inputs, under each condition and on grids around one wave."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from unrace.card.forcing.rewriting import rewrite
from unrace.card.outcomes import Cell, Condition
from unrace.card.replay.repeater import LaunchFault, Trial
from unrace.card.replay.safety import require_bounded, require_same_registers
from unrace.card.replay.session import Session
from unrace.model.errors import InputError
from unrace.model.launch import Dim3, Launch
from unrace.repair.listing import Listing


def around_one_wave(sm_count: int) -> list[int]:
    """CTA counts on both sides of where SMs start to hold a second CTA, or to take one after another."""
    return sorted({1, max(sm_count // 2, 1), sm_count, sm_count + 1, 2 * sm_count, 4 * sm_count})


def smaller_grids(launch: Launch, sm_count: int) -> list[Dim3]:
    """Corners of the launch's own grid, in whole clusters. A larger grid would run past the buffers."""
    grids = []
    for ctas in around_one_wave(sm_count):
        sides = []
        for full, step in zip(launch.grid, launch.cluster or (1, 1, 1), strict=True):
            sides.append(min(full, math.ceil(ctas / step) * step))
            ctas = math.ceil(ctas / sides[-1])
        grids.append((sides[0], sides[1], sides[2]))
    return list(dict.fromkeys([*grids, launch.grid]))


def stress_launch(
    session: Session, launch: Launch, runs: int, conditions: Sequence[Condition], *, waves: bool = False
) -> Iterator[Cell]:
    """`launch` is resolved. One that could block raises InputError before anything runs."""
    listing = Listing(launch.ptx, launch.kernel, launch.ptx_name)
    results = [require_bounded(launch, listing)]
    grids = smaller_grids(launch, session.device().sm_count) if waves else [launch.grid]
    for grid in set(grids) - {launch.grid}:
        results.append(require_bounded(replace(launch, grid=grid), listing))
    try:
        require_same_registers(listing, ptx := rewrite(listing))
    except InputError:
        if any(result.verdict != "clean" for result in results):
            raise
        ptx = listing.text  # The check has shown that every wait ends.
    for grid in grids:
        config = {"kernel": launch.kernel, **launch.config, "CTAs": math.prod(grid)}
        plain, first = Trial(ptx, grid=grid), None
        # Only a kernel that is meant to start early has to cope with it.
        for condition in (each for each in conditions if each != "dependent" or launch.dependent_launch):
            trial = replace(plain, condition=condition)
            try:
                first = first or session.run(plain, 1)[0]
                outcomes = session.run(trial, runs - 1)
            except LaunchFault as fault:
                yield Cell(config, condition, failure=f"the kernel died on the GPU: {fault}")
                break
            distinct = len({first, *outcomes})
            difference = (
                session.difference(plain, first, trial, range(len(first)), runs) if distinct > 1 else None
            )
            yield Cell(config, condition, runs, distinct, difference)
