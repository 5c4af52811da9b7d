"""Sentence pairs labelled for inference, as MNLI's and SNLI's files and their copies have them."""

import collections
from collections.abc import Collection, Iterable, Iterator

from coins_jax.core.errors import UserError
from coins_jax.core.io import reading, tables
from coins_jax.core.io.files import hash_texts
from coins_jax.core.io.tables import named_rows
from erec_jax.data.records import Pair

# In the order in which the Hugging Face hub numbers them.
LABELS = ("entailment", "neutral", "contradiction")
_NUMBERS = {name: at for at, word in enumerate(LABELS) for name in (word, str(at))}
_FIELDS = ("premise", "sentence1"), ("hypothesis", "sentence2"), ("goldlabel", "label")
# Where annotators did not agree.
_NO_LABEL = ("-", "-1")
_COLUMNS = "premise, hypothesis and label"


def _is_header(names: Collection[str]) -> bool:
    return all(any(name in names for name in spellings) for spellings in _FIELDS)


def read_nli(file: reading.Path) -> Iterator[tuple[Pair, int | None]]:
    head, lines = reading.peek(reading.read_lines(file))
    header = tables.find_header(head, _is_header)
    is_published = header and header.delimiter == "\t" and "sentence1parse" in header.columns
    rows = (
        tables.unquoted_rows(lines, header)
        if header and is_published
        else named_rows(head, lines, _is_header)
    )
    if rows is None:
        raise UserError(f"{file}: no header; name MNLI's file, or a table of {_COLUMNS}")
    for row in rows:
        first, second, label = (row.text(*spellings) for spellings in _FIELDS)
        if label.lower() not in (*_NUMBERS, *_NO_LABEL):
            raise UserError(f"{row.where}: label {label!r}; give one of {', '.join(LABELS)}")
        yield Pair(first, second), _NUMBERS.get(label.lower())


def sample_nli(
    files: Iterable[reading.Path], held_out: Collection[str], count: int, seed: int
) -> tuple[dict[Pair, int], dict[str, int]]:
    """`count` distinct pairs, or all for 0, drawn and ordered by content, and what was left out."""
    labels: dict[Pair, int] = {}
    counts = collections.Counter(read=0, in_dev_or_test=0, without_label_or_words=0)
    for pair, label in (found for file in files for found in read_nli(file)):
        counts["read"] += 1
        if (key := pair.key) in held_out:
            counts["in_dev_or_test"] += 1
        elif label is None or key.startswith(" "):
            counts["without_label_or_words"] += 1
        else:
            labels.setdefault(pair, label)
    order = sorted(labels, key=lambda pair: hash_texts([str(seed), *pair]))
    return {pair: labels[pair] for pair in order[: count or None]}, counts
