"""From a file of code to its PTX modules, and from those to one launch of each kernel."""

import dataclasses
import os
import re
from collections.abc import Callable
from pathlib import Path

from unrace.binaries.embedded_ptx import is_binary, units
from unrace.isa.amd import metadata
from unrace.model.errors import InputError
from unrace.model.launch import Launch
from unrace.plumbing import fields
from unrace.plumbing.names import function_name
from unrace.plumbing.reading import PathLike, decode
from unrace.sources import amd
from unrace.sources.overrides import LaunchOptions, apply
from unrace.sources.parameter_names import parameter_names

_CUDA_SUFFIXES = (".cu", ".cuh")
_MACHINE_CODE_SUFFIXES = (".sass", ".amdgcn", ".s")
_ENTRY = re.compile(r'//[^\n]*|/\*.*?\*/|"[^"\n]*"|\.entry\s+([\w$]+)', re.DOTALL)
_TARGET = re.compile(r"^\s*\.target\s+sm_(\d+)", re.MULTILINE)
_LISTED_KERNELS = 8


class NoSuchKernel(InputError):
    """The code is fine, but lacks the kernel that was asked for."""


def launches_in_file(
    path: PathLike, data: bytes, options: LaunchOptions, compile_cuda: Callable[..., str]
) -> list[Launch]:
    """One launch of each kernel in a listing, a source or a binary, described by normalised `options`."""
    name, suffix = os.fspath(path), Path(path).suffix.lower()
    if found := amd.listings_in(path, data, options):
        return launches_in_ptx(found[1], found[0], options)
    if is_binary(data):
        return _launches_in_binary(name, data, options)
    if suffix == ".py":
        raise InputError(f"{name} is a Python program; check its kernels with `unrace run {name}`")
    if suffix in _MACHINE_CODE_SUFFIXES:
        raise InputError(f"{name} is machine code; check it with `unrace scan {name}`")
    if suffix not in _CUDA_SUFFIXES:
        return launches_in_ptx([decode(data, name)], name, options)
    ptx = compile_cuda(
        path,
        options.get("arch"),
        include=options.get("include") or (),
        define=options.get("define") or (),
        nvcc_flags=options.get("nvcc_flags") or (),
    )
    if not kernel_names(ptx):
        raise InputError(f"{name} defines no __global__ function; a template has to be instantiated")
    return [
        dataclasses.replace(
            each, arg_names=each.arg_names or parameter_names(ptx, str(each.kernel), each.ptx_name)
        )
        for each in launches_in_ptx([ptx], f"{name} (PTX)", options)
    ]


def launches_in_ptx(modules: list[str], name: str, options: LaunchOptions) -> list[Launch]:
    kernels = [(ptx, kernel) for ptx in modules for kernel in kernel_names(ptx)]
    if not kernels:
        # The parser says better than a pattern can what is wrong with such a file.
        return [apply(Launch(modules[0], ptx_name=name), options)]
    if wanted := options.get("kernel"):
        kernels = _named(kernels, wanted, name)
    return [
        dataclasses.replace(apply(Launch(ptx, ptx_name=name), options), kernel=kernel)
        for ptx, kernel in kernels
    ]


def kernel_names(ptx: str) -> list[str]:
    if ".amdhsa_kernel " in ptx:
        return metadata.kernel_names(ptx)
    return list(dict.fromkeys(filter(None, _ENTRY.findall(ptx))))


def _named(kernels: list[tuple[str, str]], wanted: str, name: str) -> list[tuple[str, str]]:
    """The kernel called `wanted`, or else every overload and instantiation of that C++ name."""
    chosen = [entry for entry in kernels if entry[1] == wanted] or [
        entry for entry in kernels if f"::{function_name(entry[1])[0]}".endswith(f"::{wanted}")
    ]
    if not chosen:
        names = list(dict.fromkeys(kernel for _, kernel in kernels))
        raise NoSuchKernel(f"{name} has no kernel {wanted!r}; it has {_listed(names)}")
    return chosen


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _LISTED_KERNELS} more" if len(names) > _LISTED_KERNELS else ""
    return ", ".join(names[:_LISTED_KERNELS]) + more


def _launches_in_binary(name: str, image: bytes, options: LaunchOptions) -> list[Launch]:
    with fields.within(name):
        found = units(image, options.get("arch"))
    modules = list(dict.fromkeys(ptx for unit in found for ptx in unit.ptx))
    remedy = "build it with -lineinfo or -gencode arch=compute_XX,code=compute_XX"
    if not modules:
        raise InputError(f"{name} carries no PTX: {remedy}; `unrace scan` checks machine code alone")
    opaque = sorted({function for unit in found for function in unit.machine_code_only})
    if opaque and not options.get("kernel"):
        raise InputError(f"{name} carries no PTX for {_listed(opaque)}: {remedy}, or choose with --kernel")
    launches = launches_in_ptx(modules, f"{name} (PTX)", options)
    return _newest_for(arch, launches, name) if (arch := options.get("arch")) else launches


def _newest_for(arch: str, launches: list[Launch], name: str) -> list[Launch]:
    """For each kernel, the driver would compile the newest PTX that the card can run."""
    ceiling = int(re.sub(r"\D", "", arch))
    targets = [int(match[1]) if (match := _TARGET.search(launch.ptx)) else 0 for launch in launches]
    runnable = [pair for pair in zip(targets, launches, strict=True) if pair[0] <= ceiling]
    if not runnable:
        raise InputError(f"{name} carries no PTX that {arch} can run, only sm_{min(targets)} and later")
    newest = {launch.kernel: target for target, launch in sorted(runnable, key=lambda pair: pair[0])}
    return [launch for target, launch in runnable if target == newest[launch.kernel]]
