"""A launch through SentryWard 0.1.1, with the same grid and arguments."""

import json
import re
import resource
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.scorecard.checks import Outcome
from benchmarks.scorecard.corpus import cpu_seconds
from unrace import Buffer, Launch, Struct, TensorMap
from unrace.isa.ptx.geometry import resolve
from unrace.isa.ptx.parser import parse

MEMORY_MIB = 4096
_LARGEST_TABLE_BYTES = 4096
# It reads a spin as a wait only if the spin has no way out.
_TWINS_SPIN_BOUND = re.compile(r"@p bra DONE;[^}]*trap;")
_VERDICTS = {"race_free": "clean"} | dict.fromkeys(
    ("not_wellsynced", "potential_race", "invalid_lifecycle"), "hazard"
)


def check(launch: Launch, limit_seconds: int) -> Outcome:
    with tempfile.TemporaryDirectory() as folder:
        ptx, configuration = Path(folder, "kernel.ptx"), Path(folder, "input.json")
        ptx.write_text(_TWINS_SPIN_BOUND.sub("@!p bra RETRY;\n", launch.ptx))
        configuration.write_text(json.dumps(_input(resolve(launch))))
        command = [sys.executable, "-m", "sentryward", ptx, "--input", configuration]
        # Its own limit is on the clock, which would count against it on a busy machine.
        limit = partial(resource.setrlimit, resource.RLIMIT_CPU, (limit_seconds, limit_seconds))
        start = cpu_seconds()
        done = subprocess.run(
            [*command, f"--memory-limit-mib={MEMORY_MIB}"], capture_output=True, text=True, preexec_fn=limit
        )
        seconds = cpu_seconds() - start
    if seconds >= 0.9 * limit_seconds:  # The kernel enforces the limit by a coarser clock.
        return Outcome("incomplete", seconds, reason=f"timeout: {limit_seconds} s of CPU")
    if not done.stdout:
        return Outcome("failed", seconds, reason=done.stderr[-300:])
    answer = json.loads(done.stdout)
    detail = "".join(each.get("message", "") for each in answer.get("diagnostics", [])[:1])
    return Outcome(
        _VERDICTS.get(answer["result"], "incomplete"), seconds, reason=f"{answer['result']}: {detail[:200]}"
    )


def _input(launch: Launch) -> dict:
    shape = {"grid_dim": launch.grid, "block_dim": launch.block, "cluster_dim": launch.cluster or (1, 1, 1)}
    document = {
        "schema": "spverify.kernel-input/v1",
        "entry": launch.kernel,
        "launch": shape | {"dynamic_shared_bytes": launch.smem or 0},
    }
    for position, parameter in enumerate(parse(launch.ptx, "").functions[launch.kernel].params):
        value = launch.args.get(position, Buffer())
        if parameter.is_pointer and value == 0:
            value = Buffer()
        for section, record in _records(value, parameter.type, f"buffer{position}"):
            document.setdefault(section, []).append({"parameter": position, **record})
    return document


def _records(value: object, kind: str, unnamed: str) -> Iterator[tuple[str, dict]]:
    if isinstance(value, Struct):
        covered = set()
        for offset, member in value.fields.items():
            covered.update(range(offset, offset + (8 if isinstance(member, Buffer) else 128)))
            yield from (
                (name, {**each, "offset": offset})
                for name, each in _records(member, kind, f"{unnamed}+{offset}")
            )
        size = 1 if len(value.data) % 4 else 4
        for offset in sorted(set(range(0, len(value.data), size)) - covered):
            word = int.from_bytes(value.data[offset : offset + size], "little")
            yield "arguments", {"offset": offset, "type": f"u{8 * size}", "value": word}
    elif isinstance(value, TensorMap):
        name = value.buffer.name or unnamed
        yield "declarations", {"type": "tensor_map", "object": name}
        yield "tma_descriptors", _descriptor(value) | {"object": name}
    elif isinstance(value, Buffer):
        yield "declarations", {"type": "pointer", "space": "global", "object": value.name or unnamed}
        table = np.frombuffer(value.data or b"", np.uint8)[value.offset :]
        if 0 < len(table) <= _LARGEST_TABLE_BYTES and len(table) % 4 == 0:
            yield "shape_arrays", {"element_type": "u32", "shapes": [table.view("<u4").tolist()]}
    elif isinstance(value, float):
        yield "arguments", {"type": kind, "value": min(max(value, -3e38), 3e38)}
    else:
        bits = max(int(kind[1:]), 8)
        yield "arguments", {"type": f"u{bits}", "value": value % 2**bits}


def _descriptor(tensor_map: TensorMap) -> dict:
    return {
        "element_type": {4: "16u4_align8b", 8: "u8", 16: "bf16", 32: "f32", 64: "u64"}[
            tensor_map.element_bits
        ],
        "rank": len(tensor_map.box),
        "base_byte_offset": tensor_map.buffer.offset,
        "global_shape": tensor_map.shape,
        "box_shape": tensor_map.box,
        "global_strides_bytes": tensor_map.strides_bytes,
        "element_strides": tensor_map.element_strides or (1,) * len(tensor_map.box),
        "swizzle": f"{tensor_map.swizzle_bytes}B" if tensor_map.swizzle_bytes else "none",
        "interleave": "none",
        "oob_fill": "zero",
    }
