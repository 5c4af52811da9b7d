"""Commonsense knowledge as sentences: ATOMIC's inferences, and Open Mind Common Sense."""

import logging
from collections.abc import Iterable, Iterator

from coins_jax.core.io import atomic, prose, reading, tables
from coins_jax.core.io.tables import Row
from coins_jax.core.text.sentences import clean, ends_sentence

logger = logging.getLogger(__name__)

# By ATOMIC's column. A tail may or may not bring its own "to".
_INFERENCES = {
    "xintent": "PersonX intends to",
    "xneed": "PersonX first needs to",
    "xattr": "PersonX is seen as",
    "xreact": "PersonX then feels",
    "xwant": "PersonX then wants to",
    "xeffect": "As a result, PersonX",
    "oreact": "Others then feel",
    "owant": "Others then want to",
    "oeffect": "As a result, others",
}


def _closed(text: str) -> str:
    return text if ends_sentence(text) else f"{text}."


def read_atomic(path: str) -> Iterator[str]:
    """Each event, followed by a sentence with one inference about it."""
    for file in reading.data_files(path):
        for row in tables.read_named(file, atomic.is_header, "event, xIntent, ..."):
            for event, column, tail in atomic.inferences(row):
                start = _INFERENCES[column]
                rest = tail.removeprefix("to ") if start.endswith(" to") else tail
                yield f"{_closed(event)} {start} {_closed(rest)}"


def read_omcs(path: str) -> Iterator[str]:
    """A sentence a line, or the English rows of a table with the column `text`."""
    for file in reading.data_files(path):
        head, lines = prose.open_text(reading.read_lines(file))
        header = tables.find_header(head, lambda names: {"text", "languageid"} <= {*names})
        if header and header.delimiter == "\t":
            rows = _whole_rows(tables.unquoted_rows(lines, header), len(header.columns))
        elif named := tables.named_rows(head, lines, lambda names: "text" in names):
            rows = named
        else:
            yield from (clean(line.text) for line in reading.filled(lines))
            continue
        english = (row for row in rows if row.text("languageid").lower() in ("", "en"))
        yield from filter(None, (row.required("text") for row in english))


def _whole_rows(rows: Iterable[Row], width: int) -> Iterator[Row]:
    """The published table is a database's printout, in which a line break splits a row."""
    broken = []
    for row in rows:
        if row.line.text.count("\t") == width - 1:
            yield row
        else:
            broken.append(row.where)
    if broken:
        logger.warning("Skipped %d line(s) that are no whole row, first %s", len(broken), broken[0])
