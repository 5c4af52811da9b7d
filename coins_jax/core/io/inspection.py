"""What both `check` commands share: how files were read, and the spread of lengths."""

import logging
import pathlib
import shutil
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from coins_jax.core.errors import UserError
from coins_jax.core.io import reading
from coins_jax.core.io.reading import Line

Summary = dict[str, Any]


class _Layouts(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.by_file: dict[Any, Any] = {}

    def emit(self, record: logging.LogRecord) -> None:
        self.by_file.setdefault(*record.args or ())


def spread(lengths: Iterable[int]) -> dict[str, float]:
    found = list(lengths) or [0]
    return {"least": min(found), "median": statistics.median(found), "most": max(found)}


def words(texts: Iterable[str]) -> dict[str, float]:
    return spread(len(text.split()) for text in texts if text)


def inspect(
    source: str,
    kind: str | None,
    guess: Callable[[str], str],
    kinds: Mapping[str, Callable[[str], Summary]],
) -> Summary:
    """Reads `source` as its `kind`, or as what it looks like."""
    with tempfile.NamedTemporaryFile() as copy:
        if is_pipe := source == "-" or pathlib.Path(source).is_fifo():
            # A pipe could not be both guessed at and read.
            with sys.stdin.buffer if source == "-" else open(source, "rb") as pipe:
                shutil.copyfileobj(pipe, copy)
            copy.flush()
        path, listener = copy.name if is_pipe else source, _Layouts()
        try:
            kind = kind or guess(path)
            reading.LAYOUTS.handlers = [listener]
            reading.LAYOUTS.setLevel(logging.DEBUG)
            summary = kinds[kind](path)
        except UserError as error:
            raise UserError(str(error).replace(copy.name, source)) from error
        finally:
            reading.LAYOUTS.setLevel(logging.NOTSET)
    layouts = {str(file).replace(copy.name, source): how for file, how in listener.by_file.items()}
    return {"kind": kind, "read_as": layouts} | summary


def head(file: reading.Path) -> list[Line]:
    return reading.peek(reading.read_lines(file))[0]
