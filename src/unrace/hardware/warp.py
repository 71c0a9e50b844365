"""The lanes of a warp: member masks (PTX ISA 9.7.13.2), shuffles (9.7.9.6) and elections (9.7.13.14)."""

from typing import Any

import numpy as np

from unrace.model.threads import WARP, WARP_MASK


def named_threads(member_mask: int, warp: int) -> int:
    """The threads of the CTA that a member mask names in this warp."""
    return (member_mask & WARP_MASK) << warp * WARP


def elected_lane(member_mask: Any) -> Any:
    """The manual leaves it open; an H200 picks the lowest."""
    return np.bitwise_count(member_mask - 1 & ~member_mask & WARP_MASK)


def source_lanes(mode: str, own: Any, lane: Any, clamp: Any) -> Any:
    """The lane that each thread of a shuffle reads; 32 more than its own where that is out of range."""
    own, lane, segment, bound = (
        np.asarray(field & 31).astype(np.int64) for field in (own, lane, clamp >> 8, clamp)
    )
    first, last = own & segment, own & segment | bound & ~segment
    if mode == "up":
        return np.where(own - lane >= last, own - lane, own + WARP)
    source = own + lane if mode == "down" else own ^ lane if mode == "bfly" else first | lane & ~segment
    return np.where(source <= last, source, own + WARP)
