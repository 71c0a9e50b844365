"""How many CTAs a Hopper GPU runs at once."""

from unrace.kernels.hopper.parameters import MAX_SHARED_BYTES

_RESERVED_BYTES = 1024  # of an SM's shared memory, for each CTA
# The share of the SMs that clusters of each size can fill, as a cluster lies within one GPC.
_USABLE = {1: 1.0, 2: 1.0, 3: 0.89, 4: 0.91, 5: 0.84, 6: 0.78, 7: 0.8, 8: 0.91, 16: 0.85}


def usable_sms(cluster: int, sm_count: int) -> int:
    return max(int(sm_count * _USABLE[cluster]), 1)


def shared_bytes_for_each(ctas_per_sm: int) -> int:
    return (MAX_SHARED_BYTES + _RESERVED_BYTES) // ctas_per_sm - _RESERVED_BYTES
