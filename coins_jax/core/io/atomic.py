"""The rows of ATOMIC (Sap et al., 2019): an event, and a column for each kind of inference."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from coins_jax.core.errors import UserError
from coins_jax.core.io.tables import Row

COLUMNS = "xintent", "xneed", "xattr", "xreact", "xwant", "xeffect", "oreact", "owant", "oeffect"


class Inference(NamedTuple):
    event: str
    column: str
    tail: str


def is_header(names: Collection[str]) -> bool:
    return "event" in names and not {*COLUMNS}.isdisjoint(names)


def inferences(row: Row) -> Iterator[Inference]:
    if not (event := row.text("event")):
        raise UserError(f"{row.where}: the event is empty; fill it in, or remove the row")
    for column in COLUMNS:
        for tail in _tails(row, column):
            if tail.lower() not in ("", "none"):
                yield Inference(event, column, tail)


def _tails(row: Row, column: str) -> list[str]:
    """A cell is a list, or one tail."""
    if (tails := row.items(column)) is None and row.text(column).startswith("["):
        raise UserError(f'{row.where}: bad list {row.text(column)!r:.40}; write it as ["a", "b"]')
    return [row.text(column)] if tails is None else tails
