"""Twins for member masks, aligned instructions and register moves."""

import numpy as np

from tests.twins.twin import Twin, first

THREAD = np.arange(128)
TWINS = (
    Twin("shuffle_waits_for_lanes", "hang", lambda x: x[THREAD & 96] + x[THREAD & 96 | 8], may_stall=True),
    Twin("lane_outside_its_mask", "barrier-misuse", lambda x: x[THREAD ^ 1], may_stall=True),
    Twin("sum_over_exited_lanes", "undefined-lane", lambda x: np.add.reduceat(x[:100], [0, 32, 64, 96])),
    Twin("barrier_in_a_branch", "divergent-barrier", lambda x: x[99::-1], may_stall=True),
    Twin("warp_arrives_twice", "repeated-arrival", first(128), may_stall=True),
    Twin("matrix_load_by_eight_lanes", "divergent-warp", first(128), may_stall=True),
    Twin("one_warp_gives_registers", "register-misuse", first(384), threads=384, may_stall=True),
    Twin("one_lane_gives_spare_registers", "partial-register-move", first(256), threads=256, may_stall=True),
)
