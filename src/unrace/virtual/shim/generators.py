"""CUDA's random generators.

The state is a seed and an offset, as on a card. The numbers are the card's where `draws` knows them, and
otherwise the CPU's.
"""

import struct
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from unrace.model.cards import Card
from unrace.virtual.shim import draws
from unrace.virtual.shim.storages import CUDA, state_of

_STATE = struct.Struct("<QQ")
_OFFSET_STEP = 4


class DeviceGenerator(torch._C.Generator):
    device = CUDA
    _seed = _offset = 0

    def manual_seed(self, seed: int) -> "DeviceGenerator":
        self._seed, self._offset = int(seed) % (1 << 64), 0
        return self

    def seed(self) -> int:
        return self.manual_seed(super().seed()).initial_seed()

    def initial_seed(self) -> int:
        return self._seed

    def get_offset(self) -> int:
        return self._offset

    def set_offset(self, offset: int) -> "DeviceGenerator":
        self._offset = offset
        return self

    def get_state(self) -> Any:
        return torch.tensor(list(_STATE.pack(self._seed, self._offset)), dtype=torch.uint8, device="cpu")

    def set_state(self, state: Any) -> "DeviceGenerator":
        self._seed, self._offset = _STATE.unpack(bytes(state.tolist()))
        return self

    def draw(self, compute: Callable[[], Any], func: Any, args: Any, kwargs: Any, card: Card) -> Any:
        """`compute` runs the operator on the CPU, which gives its result's layout and its errors."""
        offset = self._offset
        with self._drawing():
            result = compute()
        given = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | kwargs
        name = func.overloadpacket.__name__
        if torch.is_tensor(result) and (distribution := draws.distribution_of(name, given, result.dtype)):
            self._offset = offset + draws.offsets_taken(distribution, result.numel(), card)
            if not state_of(result).unknown:
                draws.fill(result.detach(), distribution, card, self._seed, offset)
        return result

    @contextmanager
    def _drawing(self) -> Iterator[None]:
        """For one operator, whether it is given this generator or takes the CPU's default."""
        seed, kept = zlib.crc32(_STATE.pack(self._seed, self._offset)), torch.default_generator.get_state()
        self._offset += _OFFSET_STEP
        for generator in (self, torch.default_generator):
            torch._C.Generator.manual_seed(generator, seed)
        try:
            yield
        finally:
            torch.default_generator.set_state(kept)


class _GeneratorType(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, torch._C.Generator)

    def __call__(cls, device: Any = "cpu") -> Any:
        is_host = not isinstance(device, int) and torch.device(device).type == "cpu"
        return torch._C.Generator() if is_host else DeviceGenerator()


class Generator(metaclass=_GeneratorType):
    """Stands for `torch.Generator`."""


def members(default: DeviceGenerator) -> dict[str, Any]:
    """By their names in `torch.cuda`."""
    return {
        "default_generators": (default,),
        "manual_seed": lambda seed: default.manual_seed(seed),
        "manual_seed_all": lambda seed: default.manual_seed(seed),
        "seed": lambda: default.seed(),
        "seed_all": lambda: default.seed(),
        "initial_seed": lambda: default.initial_seed(),
        "get_rng_state": lambda device=None: default.get_state(),
        "get_rng_state_all": lambda: [default.get_state()],
        "set_rng_state": lambda new_state, device=None: default.set_state(new_state),
        "set_rng_state_all": lambda new_states: default.set_state(new_states[0]),
    }
