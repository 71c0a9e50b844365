"""What a listing says of a kernel besides its code (LLVM's AMDGPU guide, "Code Object V5 Metadata").

The `.amdhsa_kernel` block says what the first registers hold, and the `.amdgpu_metadata` block lists the
arguments. `as_directives` writes both for a code object, so that a launch needs nothing but its text.
"""

import re
import struct
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from unrace.isa.amd.variables import Variable, variables_in
from unrace.model.errors import InputError

_DESCRIPTOR = re.compile(r"^\s*\.amdhsa_kernel\s+(\S+)(.*?)\.end_amdhsa_kernel", re.MULTILINE | re.DOTALL)
_SETTING = re.compile(r"\.amdhsa_(\w+)\s+(0x[0-9a-fA-F]+|\d+)\s*(?:$|;|//)", re.MULTILINE)
_METADATA = re.compile(r"\.amdgpu_metadata\b(.*?)\.end_amdgpu_metadata", re.DOTALL)
# The user SGPRs in the order in which they are loaded, which is also that of their bits in a descriptor.
USER_SGPRS = {
    "private_segment_buffer": 4,
    "dispatch_ptr": 2,
    "queue_ptr": 2,
    "kernarg_segment_ptr": 2,
    "dispatch_id": 2,
    "flat_scratch_init": 2,
    "private_segment_size": 1,
}
SYSTEM_SGPRS = ("workgroup_id_x", "workgroup_id_y", "workgroup_id_z", "workgroup_info")
_SIZES = ("group_segment_fixed_size", "private_segment_fixed_size")  # a directive may give a symbol instead
_BINARY = struct.Struct("<I40xIIIHH4x")  # LDS bytes, resource words 3, 1 and 2, user SGPRs, preload


class Argument(NamedTuple):
    """`kind` is `global_buffer`, `by_value`, or one that starts with `hidden_`, which the runtime fills."""

    name: str
    offset: int
    size: int
    kind: str


class Description(NamedTuple):
    """`settings` holds the `.amdhsa_` directives, without that prefix."""

    name: str
    settings: Mapping[str, int]
    arguments: tuple[Argument, ...]
    max_threads: int
    required_block: tuple[int, ...]
    variables: Mapping[str, Variable]  # those in global memory

    @property
    def given(self) -> list[Argument]:
        """Those that a launch passes."""
        return [each for each in self.arguments if not each.kind.startswith("hidden_")]

    @property
    def labels(self) -> tuple[str, ...]:
        """Their names in the source, where these tell them apart."""
        names = [each.name for each in self.given]
        return tuple(name if names.count(name) == 1 else "" for name in names)


def kernel_names(listing: str) -> list[str]:
    return list(dict.fromkeys(match[1] for match in _DESCRIPTOR.finditer(listing)))


def describe(listing: str, kernel: str, source: str) -> Description:
    block = next(match[2] for match in _DESCRIPTOR.finditer(listing) if match[1] == kernel)
    settings = {name: int(value, 0) for name, value in _SETTING.findall(block)}
    try:
        entry = next((each for each in _kernels(listing) if each[".name"] == kernel), None)
        if entry is None and settings.get("user_sgpr_kernarg_segment_ptr"):
            raise InputError(f"{source} has no .amdgpu_metadata for {kernel}, so its arguments are not known")
        return _description(kernel, settings, entry or {}, variables_in(listing))
    except (KeyError, TypeError, ValueError, AttributeError):
        raise InputError(f"the .amdgpu_metadata of {source} is damaged") from None


def _description(
    kernel: str, settings: dict[str, int], entry: Mapping[str, Any], variables: dict[str, Variable]
) -> Description:
    arguments = tuple(
        Argument(
            str(each.get(".name", "")), int(each[".offset"]), int(each[".size"]), str(each[".value_kind"])
        )
        for each in entry.get(".args") or ()
    )
    sizes = {name: int(entry[f".{name}"]) for name in _SIZES if f".{name}" in entry}
    required = tuple(map(int, entry.get(".reqd_workgroup_size") or ()))
    return Description(
        kernel,
        settings | sizes,
        arguments,
        int(entry.get(".max_flat_workgroup_size", 0)),
        required,
        variables,
    )


@lru_cache(maxsize=2)
def _kernels(listing: str) -> list[Mapping[str, Any]]:
    import yaml

    loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
    try:
        documents = [yaml.load(block.strip(), loader) for block in _METADATA.findall(listing)]
    except yaml.YAMLError as error:
        raise ValueError from error
    return [kernel for document in documents for kernel in document["amdhsa.kernels"]]


def as_directives(descriptors: Mapping[str, bytes], kernels: Sequence[Mapping[str, Any]]) -> str:
    """From a code object's 64-byte descriptors, by kernel, and the entries of its metadata note."""
    import yaml

    lines = []
    for name, descriptor in descriptors.items():
        settings = (f"\t.amdhsa_{key} {value}" for key, value in _settings(descriptor).items())
        lines += [f".amdhsa_kernel {name}", *settings, ".end_amdhsa_kernel"]
    document = yaml.safe_dump({"amdhsa.kernels": list(kernels)})
    return "\n".join([*lines, ".amdgpu_metadata", document, ".end_amdgpu_metadata", ""])


def _settings(descriptor: bytes) -> dict[str, int]:
    lds_bytes, third, _, second, user, preload = _BINARY.unpack(descriptor)
    return {
        "group_segment_fixed_size": lds_bytes,
        "user_sgpr_count": second >> 1 & 31,
        **{f"user_sgpr_{name}": user >> bit & 1 for bit, name in enumerate(USER_SGPRS)},
        "user_sgpr_kernarg_preload_length": preload & 127,
        "user_sgpr_kernarg_preload_offset": preload >> 7,
        **{f"system_sgpr_{name}": second >> bit & 1 for bit, name in enumerate(SYSTEM_SGPRS, 7)},
        "system_vgpr_workitem_id": second >> 11 & 3,
        "tg_split": third >> 16 & 1,
    }
