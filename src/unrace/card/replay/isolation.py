"""An object that lives in a child process, so that a fault or a stuck kernel costs only that process."""

import math
import pickle
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import Any, Self

from unrace.model.errors import ToolError, UnraceError

# Not `multiprocessing`: a fork cannot use CUDA, and a spawn runs the user's script again.
_START = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from unrace.card.replay.isolation import serve; serve(int(sys.argv[1]))"
)
_GRACE_S = 5


class ChildEnded(ToolError):
    """The child died, or was killed because it ran past its time."""


class Child:
    """`factory(*arguments)` in a process of its own, which is killed at `deadline`, a `time.monotonic()`."""

    def __init__(self, factory: Callable[..., object], *arguments: object, deadline: float) -> None:
        self._deadline = deadline
        self._pipe, theirs = Pipe()
        with theirs:
            command = [sys.executable, "-c", _START, str(theirs.fileno()), *map(str, sys.path)]
            self._process = subprocess.Popen(command, pass_fds=[theirs.fileno()])
        try:
            self._ask(factory, arguments)
        except BaseException:
            self.close()
            raise

    def call(self, method: str, *arguments: object) -> Any:
        return self._ask(method, arguments)

    def _ask(self, what: object, arguments: tuple[object, ...]) -> Any:
        try:
            self._pipe.send((what, arguments, self._seconds_left()))
            if not self._pipe.poll(self._seconds_left()):
                self.close()
                raise ChildEnded("the work on the GPU ran past its time limit and was killed")
            error, value = self._pipe.recv()
        except (EOFError, OSError):
            raise ChildEnded(f"the child process {_ending(self._process.wait())}") from None
        if error:
            raise error
        return value

    def _seconds_left(self) -> float:
        return max(self._deadline - time.monotonic(), 0)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._pipe.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _ending(status: int) -> str:
    return f"was ended by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"


def serve(descriptor: int) -> None:
    """The child's side: build the object from the first message, and call its methods for the rest."""
    pipe, host = Connection(descriptor), None
    while True:
        try:
            message = pipe.recv_bytes()
        except (EOFError, KeyboardInterrupt):
            return
        reply: tuple[UnraceError | None, object]
        try:
            what, arguments, seconds_left = pickle.loads(message)
            signal.alarm(math.ceil(seconds_left) + _GRACE_S)  # ends this process even if its parent is gone
            if host is None:
                host, reply = what(*arguments), (None, None)
            else:
                reply = None, getattr(host, what)(*arguments)
        except UnraceError as error:
            reply = error, None
        except Exception:
            reply = ToolError(f"the child process failed:\n{traceback.format_exc().rstrip()}"), None
        sys.stdout.flush()
        pipe.send(reply)
