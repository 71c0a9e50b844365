"""A fault in unrace itself costs one launch its verdict, and never reads as a hazard."""

import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from unrace.model.errors import ToolError, UnraceError


@contextmanager
def own_failures(but: type[Exception] = UnraceError) -> Iterator[None]:
    try:
        yield
    except (UnraceError, but):
        raise
    except Exception as error:
        where = "; UNRACE_TRACEBACK=1 shows where"
        if os.environ.get("UNRACE_TRACEBACK"):
            where = "\n" + traceback.format_exc().rstrip()
        raise ToolError(f"unrace itself failed ({type(error).__name__}: {error}){where}") from error
