"""The exceptions that commands show without a traceback."""

import contextlib
from collections.abc import Iterator


class UserError(Exception):
    """A fault in the user's files, settings or set-up. The message is one line with a remedy."""


class Stopped(Exception):
    """The run was told to stop, and has saved its progress."""


@contextlib.contextmanager
def out_of_memory(doing: str, remedy: str) -> Iterator[None]:
    """Tells it in one line. JAX raises it as either of two types, with XLA's status in front."""
    try:
        yield
    except (MemoryError, RuntimeError, ValueError) as error:
        if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error):
            raise UserError(f"out of memory in {doing}; {remedy}") from error
        raise
