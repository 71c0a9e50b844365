from unrace.model.cards import card_for
from unrace.virtual.gpu import Gpu


class Heard:
    """An observer that keeps what it is told."""

    def __init__(self):
        self.launches, self.gaps, self.reads, self.meetings, self.faults, self.unexecuted = (
            [] for _ in range(6)
        )
        self.launched, self.read, self.met = self.launches.append, self.reads.append, self.meetings.append

    def unchecked(self, kernel, gap):
        self.gaps.append((kernel, gap.reason))

    def without_ptx(self, kernel, reason, image=b""):
        self.gaps.append((kernel, reason))

    def not_executed(self, kernel, reason):
        self.unexecuted.append(reason)

    def faulted(self, launch, fault):
        self.faults.append(fault)


def virtual_gpu(arch="sm_90", limit_seconds=60, **options):
    return Gpu(card_for(arch), Heard(), limit_seconds, **options)
