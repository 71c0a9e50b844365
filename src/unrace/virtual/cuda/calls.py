"""How a method is made to answer CUDA's calls, and the statuses that it can refuse them with."""

import inspect
import platform
from collections.abc import Callable, Iterator
from enum import IntEnum
from typing import Any, NewType, TypeVar

Int = NewType("Int", int)  # A 32-bit parameter. The rest of its word is rubbish, and is dropped.
_REGISTERS = 6
Handler = Callable[..., int | None]
Method = TypeVar("Method", bound=Callable[..., Any])


class Status(IntEnum):
    """Spelt as in `CUresult`. `cudaError_t` has the same numbers, and the names below."""

    SUCCESS = 0
    INVALID_VALUE = 1
    OUT_OF_MEMORY = 2
    INVALID_CONFIGURATION = 9
    INVALID_SYMBOL = 13
    INVALID_DEVICE = 101
    INVALID_IMAGE = 200
    FILE_NOT_FOUND = 301
    INVALID_HANDLE = 400
    ILLEGAL_STATE = 401
    NOT_FOUND = 500
    NOT_READY = 600
    ASSERT = 710
    HOST_MEMORY_ALREADY_REGISTERED = 712
    HOST_MEMORY_NOT_REGISTERED = 713
    LAUNCH_FAILED = 719
    COOPERATIVE_LAUNCH_TOO_LARGE = 720
    NOT_PERMITTED = 800
    NOT_SUPPORTED = 801
    STREAM_CAPTURE_UNSUPPORTED = 900
    STREAM_CAPTURE_INVALIDATED = 901
    STREAM_CAPTURE_UNMATCHED = 903
    STREAM_CAPTURE_UNJOINED = 904
    STREAM_CAPTURE_ISOLATION = 905
    STREAM_CAPTURE_IMPLICIT = 906
    CAPTURED_EVENT = 907
    GRAPH_EXEC_UPDATE_FAILURE = 910
    INVALID_CLUSTER_SIZE = 912
    UNKNOWN = 999


_RUNTIME_NAMES = {
    Status.OUT_OF_MEMORY: "MemoryAllocation",
    Status.INVALID_IMAGE: "InvalidKernelImage",
    Status.INVALID_HANDLE: "InvalidResourceHandle",
    Status.NOT_FOUND: "SymbolNotFound",
    Status.LAUNCH_FAILED: "LaunchFailure",
}
_DESCRIPTIONS = {
    Status.SUCCESS: "no error",
    Status.INVALID_VALUE: "invalid argument",
    Status.INVALID_DEVICE: "invalid device ordinal",
    Status.INVALID_HANDLE: "invalid resource handle",
    Status.NOT_SUPPORTED: "operation not supported",
    Status.STREAM_CAPTURE_UNSUPPORTED: "operation not permitted when stream is capturing",
    Status.ASSERT: "device-side assert triggered",
}


def status_name(number: int, *, of_driver: bool) -> str:
    if number not in set(Status):
        return "unrecognized error code"
    status, kind = Status(number), "ERROR_" * bool(number)
    if of_driver:
        return f"CUDA_{kind}{status.name}"
    return "cuda" + (kind.title() + _RUNTIME_NAMES.get(status, status.name.title())).replace("_", "")


def status_description(number: int) -> str:
    name = status_name(number, of_driver=True).removeprefix("CUDA_ERROR_").replace("_", " ").lower()
    return _DESCRIPTIONS.get(number, name)  # type: ignore[call-overload]


class Refusal(Exception):
    """A call fails with this status, as it would on a GPU."""

    def __init__(self, status: Status = Status.INVALID_VALUE) -> None:
        self.status = status


def require(condition: object, status: Status = Status.INVALID_VALUE) -> None:
    if not condition:
        raise Refusal(status)


def answers(names: str, **keywords: Any) -> Callable[[Method], Method]:
    """The method takes the first words of these calls, and `keywords`. What it returns is their result."""

    def mark(method: Method) -> Method:
        vars(method).setdefault("calls", {}).update(dict.fromkeys(names.split(), keywords))
        return method

    return mark


def handlers_of(part: object) -> Iterator[tuple[str, Callable[[list[int]], int | None]]]:
    for _, method in inspect.getmembers(part, lambda each: hasattr(each, "calls")):
        for name, keywords in method.calls.items():
            yield name, _taking_words(method, keywords)


def stacked(words: tuple[int, ...], skipped: int = 0) -> tuple[int, ...]:
    """The words on the stack, where large structures are passed. `words` lacks the first `skipped`."""
    if platform.machine() != "x86_64":
        raise NotImplementedError("structures that are passed by value are only read on x86-64")
    return words[_REGISTERS - skipped :]


def narrow(word: int) -> Int:
    return Int((word + (1 << 31)) % (1 << 32) - (1 << 31))


def _taking_words(method: Handler, keywords: dict[str, Any]) -> Callable[[list[int]], int | None]:
    parameters = [
        each for each in inspect.signature(method).parameters.values() if each.kind != each.KEYWORD_ONLY
    ]
    narrowed = [each.annotation is Int for each in parameters if each.default is each.empty]
    takes_all = any(each.kind == each.VAR_POSITIONAL for each in parameters)

    def handle(words: list[int]) -> int | None:
        given = [narrow(word) if is_int else word for word, is_int in zip(words, narrowed, strict=False)]
        return method(*given, *words[len(given) :] if takes_all else (), **keywords)

    return handle
