"""Running a program, in a child process, with every launch's buffers hashed before and after it."""

import hashlib
import os
import random
import runpy
import sys
import threading
import traceback
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec

import numpy as np

from unrace.card.cupti import calls
from unrace.card.cupti.calls import CallbackData
from unrace.card.cupti.encodings import EncodedMaps
from unrace.card.cupti.memory import CardMemory
from unrace.card.cupti.modules import Modules
from unrace.card.driver import open_driver
from unrace.card.helpers import Helpers
from unrace.card.traces import Record
from unrace.model.errors import ToolError
from unrace.sources.cuda.arguments import Allocations, is_address
from unrace.sources.cuda.tensor_maps import MAP_BYTES


class Tracer:
    def __init__(self) -> None:
        self._driver = open_driver(initialise=False)
        self._modules, self._maps = Modules(), EncodedMaps()
        self._helpers: dict[int, Helpers] = {}
        self._running: dict[int, tuple[Record, list[tuple[int, int]], int]] = {}
        self._records: list[Record] = []

    def trace(self, script: str, arguments: Sequence[str]) -> tuple[str, list[Record]]:
        """The GPU's name, and a record of each launch."""
        handlers = {
            **self._modules.handlers(),
            **self._maps.handlers(),
            **dict.fromkeys((*calls.LAUNCHES, *calls.LAUNCHES_EX), self._launching),
        }
        with calls.subscribed(calls.open_cupti(), handlers):
            _run(script, arguments)
        return next((each.device.name for each in self._helpers.values()), ""), self._records

    def _launching(self, call: int, data: CallbackData) -> None:
        if data.is_exit:
            if (running := self._running.pop(threading.get_ident(), None)) and not data.status[0]:
                record, ranges, stream = running
                self._records.append(
                    replace(record, outputs=self._helpers[data.context].digests(ranges, stream))
                )
            return
        start = calls.read_start(self._driver, call, data)
        if start.stream is None:
            return
        if data.context not in self._helpers:
            self._helpers[data.context] = Helpers(self._driver)
        allocations, owners = Allocations(CardMemory(self._driver)), list[int]()
        scalars, structs = list[object](), list[object]()
        for position, value in enumerate(start.values(self._driver)):
            (scalars if len(value) <= 8 else structs).append(self._placeless(value, allocations))
            owners += [position] * (len(allocations.ranges) - len(owners))
        before = self._helpers[data.context].digests(allocations.ranges, start.stream)
        # An autotuner's configurations share a name, and need not sum in the same order.
        code = self._modules.code_of(self._driver, start)
        inputs = code and code.digest, start.kernel, start.shape, scalars, before
        record = Record(start.kernel, start.shape.grid, _hashed(inputs), _hashed(structs), (), tuple(owners))
        self._running[threading.get_ident()] = record, allocations.ranges, start.stream

    def _placeless(self, data: bytes, allocations: Allocations) -> list[object]:
        """A parameter without the addresses, which change from one run of a program to the next."""
        pieces: list[object] = []
        offset = 0
        while offset < len(data):
            tiled = self._maps.find(data[offset : offset + MAP_BYTES])
            word = tiled.address if tiled else int.from_bytes(data[offset : offset + 8], "little")
            place = allocations.locate(word)
            # A pair of 32-bit numbers can look like an address, but not like one in the host's heap or stack.
            pieces.append(place or (None if is_address(word) and 0x5500 <= word >> 32 <= 0x7FFF else word))
            if tiled:
                pieces.append((tiled.data_type, tiled.shape, tiled.strides_bytes, tiled.box, tiled.swizzle))
            offset += MAP_BYTES if tiled else 8
        return pieces


def _hashed(value: object) -> bytes:
    return hashlib.sha256(repr(value).encode()).digest()


def _run(script: str, arguments: Sequence[str]) -> None:
    random.seed(0)
    np.random.seed(0)
    if find_spec("torch"):
        import torch

        torch.manual_seed(0)
    sys.argv[:] = [script, *arguments]
    sys.path.insert(0, os.path.dirname(os.path.abspath(script)))
    try:
        runpy.run_path(script, run_name="__main__")
    except SystemExit as ending:
        if ending.code:
            raise ToolError(f"{script} exited with status {ending.code}") from None
    except Exception as error:
        traceback.print_exc()
        raise ToolError(f"{script} failed with {type(error).__name__}: {error}") from None
