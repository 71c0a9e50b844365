"""The failures that unrace reports as a message and exit code 2."""


class UnraceError(Exception):
    """Something kept unrace from doing its job. The message names the cause."""


class InputError(UnraceError):
    """A file, an option or a launch is wrong, or past a stated limit."""


class ToolError(UnraceError):
    """A compiler, a disassembler or the GPU is missing, or failed."""
