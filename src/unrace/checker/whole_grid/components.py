"""Divides the grid into sets of clusters that share no written byte with any other set."""

from collections.abc import Sequence

import numpy as np

from unrace.checker.placements import Placement
from unrace.checker.whole_grid.contests import communicate, find_contests
from unrace.footprints.overlap import lowest_connected
from unrace.model.threads import Indices


def components(clusters: int, placements: Sequence[Placement]) -> list[Indices]:
    """An array for each size of set, with a row for each set. Rows and their clusters are in rising order."""
    pairs = [contest.pairs for contest in find_contests(placements, communicate)]
    leader = lowest_connected(clusters, np.concatenate([np.zeros((0, 2), np.int64), *pairs]))
    size = np.bincount(leader)[leader]
    in_order = np.argsort(leader, kind="stable")
    return [in_order[size[in_order] == each].reshape(-1, each) for each in np.unique(size).tolist()]
