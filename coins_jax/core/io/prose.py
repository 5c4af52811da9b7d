"""Plain text as passages, such as stories: one on each line, or one in each paragraph."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from coins_jax.core.io import reading, tables
from coins_jax.core.io.reading import Line
from coins_jax.core.io.tables import mostly
from coins_jax.core.text.sentences import ends_sentence, split_sentences

# What files for language models put around each text.
_TOKEN = r"(?:<\|\w+\|>|</?s>|<[be]os>|\[[BE]OS\])"
_SEPARATOR = re.compile(rf"(?:\s|{_TOKEN}|[-=_*#~]{{3}}[-=_*#~]*+|\* \* \*|```\w*)++")
_BETWEEN_TEXTS = re.compile(rf"(?:^|(?<=[.!?\"\u201d\]]))(?:\s?{_TOKEN})++|{_TOKEN}\s*$")
_LIST_MARKER = re.compile(r"\s*(?:(\d+)[.)]|[-*\u2022])\s+")
_QUOTED_CELL = re.compile(r'\s*"((?:[^"]|"")*+)"\s*')
_LONGEST_TITLE = 12


class Passage(NamedTuple):
    line: Line
    # Each ends where a sentence does, with a full stop or without.
    parts: list[str]


def open_text(lines: Iterable[Line]) -> tuple[list[Line], Iterator[Line]]:
    """As `reading.peek`, with lines such as `---` and `<|endoftext|>` made blank."""
    return reading.peek(
        line._replace(text="") if _SEPARATOR.fullmatch(line.text) else line for line in lines
    )


def sentences_of(text: str) -> list[str]:
    return split_sentences(bare(text))


def bare(text: str) -> str:
    """One passage, without the tokens around it or its number in a list."""
    text = _BETWEEN_TEXTS.sub(" ", text) if "<" in text or "OS]" in text else text
    marker = _LIST_MARKER.match(text)
    return text[marker.end() :] if marker and 0 < len(marker[1] or "") < 4 else text


def unquoted(cell: str) -> str:
    """A spreadsheet puts quotation marks around the cells of a single column too."""
    match = _QUOTED_CELL.fullmatch(cell)
    return match[1].replace('""', '"') if match else cell


def passages(lines: Iterable[Line], *, running: bool = False) -> Iterator[Passage]:
    """With `running`, lines that are too little for a passage join up even with no blank ones."""
    head, lines = reading.peek(_unmarked(*open_text(lines)))
    groups = [
        [line.text.strip() for _, line in group]
        for _, group in itertools.groupby(enumerate(head), lambda each: each[1].number - each[0])
    ]
    # The head may end inside the last paragraph.
    has_titles = len(groups) > 1 and all(map(_starts_with_title, groups[: max(2, len(groups) - 1)]))
    texts = [text for group in groups for text in group[has_titles:]]
    are_parts = mostly(
        not _ends(text) or len(split_sentences(unquoted(text))) < 2 for text in texts
    )
    if not (has_titles or (are_parts and (running or len(groups) > 1))):
        for line in reading.filled(lines):
            reading.read_as(line, "text, a passage on each line")
            yield Passage(line, [unquoted(line.text)])
        return
    layout = "text, with blank lines between the passages" + " and a title above each" * has_titles
    is_wrapped = not mostly(map(_ends, texts))
    for is_filled, group in itertools.groupby(lines, key=lambda line: bool(line.text.strip())):
        if is_filled:
            reading.read_as((paragraph := list(group))[0], layout)
            parts = [line.text.strip() for line in paragraph]
            parts = parts[has_titles and not _ends(parts[0]) and len(parts) > 1 :]
            yield Passage(paragraph[0], [" ".join(parts)] if is_wrapped else parts)


def _unmarked(head: Sequence[Line], lines: Iterable[Line]) -> Iterator[Line]:
    """Without a list's numbers or bullets, and with a line for each text between tokens."""
    is_list = mostly(bool(_LIST_MARKER.match(line.text)) for line in head)
    for line in lines:
        marker = is_list and _LIST_MARKER.match(line.text)
        first, *others = _BETWEEN_TEXTS.split(line.text[marker.end() :] if marker else line.text)
        if first.strip() or not others:
            yield line._replace(text=first)
        for text in others:
            yield from [line._replace(text=""), line._replace(text=text)]


def _ends(text: str) -> bool:
    """A gap in square brackets stands for whole sentences."""
    return ends_sentence(text) or text.endswith("]")


def _starts_with_title(paragraph: Sequence[str]) -> bool:
    first, *others = paragraph
    is_label = not _ends(first) and len(first.split()) <= _LONGEST_TITLE
    return is_label and mostly(_ends(text) and not text[0].islower() for text in others)


def read_sentences(file: reading.Path) -> Iterator[str]:
    """A sentence on each line as it stands there, or in each row of a column `text`."""
    head, lines = open_text(reading.read_lines(file))
    rows = tables.named_rows(head, lines, lambda names: "text" in names)
    if rows is None:
        return (line.text for line in reading.filled(lines))
    return filter(None, (row.required("text", "sentence") for row in rows))
