"""Progress bars with the time left, and log lines between them, on standard error."""

import logging
import sys
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar

from tqdm import tqdm

from coins_jax.core.parallel import hosts


class _BesideBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(self.format(record), file=sys.stderr)


class Bar(tqdm):
    # Otherwise tqdm starts a thread that outlives the bar.
    monitor_interval = 0


def log_beside_bars(logger: logging.Logger) -> None:
    logger.handlers, logger.propagate = [_BesideBars()], False
    logger.setLevel(logging.INFO)


def progress(
    name: str, total: int | None, unit: str, done: int = 0, items: Iterable | None = None
) -> tqdm:
    """A bar to update, or one that counts `items` and shows only if taking them is slow."""
    # In a log file every refresh stays, so refresh seldom there.
    seconds = 0.2 if sys.stderr.isatty() else 30
    return Bar(
        items,
        desc=name,
        total=total,
        initial=done,
        unit=unit,
        mininterval=seconds,
        smoothing=0.05,
        delay=0 if items is None else 3,
        disable=not hosts.is_leader(),
    )


def counted(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in counts.items())


# Is told metrics by name, and the step of their stage.
Callback = Callable[[dict[str, float], int], object]
listener: ContextVar[Callback | None] = ContextVar("listener", default=None)
