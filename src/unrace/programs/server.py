"""The process that is the absent GPU of one compiled program. The program's first CUDA call starts it."""

import socket
import sys
from pathlib import Path

from unrace.programs import events
from unrace.programs.recording import read_orders
from unrace.programs.reporter import Reporter
from unrace.virtual.cuda.channel import Remote
from unrace.virtual.cuda.interface import Interface
from unrace.virtual.reads import NotComputed

_DESCRIPTOR = 9  # as in forwarder.c


def serve(spool: Path) -> None:
    plan, emit, program = (
        read_orders(spool).plan,
        events.SpoolWriter(spool),
        Remote(socket.socket(fileno=_DESCRIPTOR)),
    )
    gpu = plan.gpu(Reporter(plan.arch or "", plan.selection, emit))
    gpu.output, interface = program.print, Interface(gpu, program)
    try:
        while True:
            program.finish(interface.answer(program.next_call()))
    except NotComputed as stop:
        print(stop, file=sys.stderr, flush=True)
        program.end_program(1)
    except ConnectionError:
        pass
    except Exception as error:
        emit(events.Failed(f"the virtual GPU failed: {type(error).__name__}: {error}"))


if __name__ == "__main__":
    serve(Path(sys.argv[1]))
