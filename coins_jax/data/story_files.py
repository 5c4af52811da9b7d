"""The layouts of story files: telling them apart and parsing each."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from coins_jax.core import tables
from coins_jax.core.errors import UserError
from coins_jax.core.sentences import clean, detokenize, ends_sentence, split_sentences
from coins_jax.core.tables import Header, Line, Path, mostly
from coins_jax.data.masks import MASK, parse_masked
from coins_jax.data.records import Story, Task
from coins_jax.data.steering import from_entries

# The task is that of the prompts being read, or None when whole stories are.
Parser = Callable[[Iterable[Line], Task | None], Iterator[Story]]

_JSON = re.compile(r'\s*(\{|\[\s*([{"]|$))')
_SENTENCE_COLUMN = re.compile(r"sentence([0-9]+)")
_FOREIGN_COLUMNS = {
    "selectedsentence": "GLUCOSE rules",
    "inputsentence1": "Story Cloze questions",
    "premise": "choice questions",
}
_SEG_GIVEN = 4


def parse_stories(files: Sequence[Path], task: Task | None = None) -> Iterator[Story]:
    """The stories of `story_files`, each with only the gaps that its file marks."""
    for file in files:
        if file.suffix.lower() == ".post":
            yield from _from_seg(file)
        elif file.suffix.lower() != ".response":
            yield from parse_lines(tables.read_lines(file), task)
        elif (post := _sibling(file, ".post")) not in files:
            if not post.exists():
                raise UserError(f"{file}: holds only endings; put {post.name} beside it")
            yield from _from_seg(post)


def parse_lines(lines: Iterable[Line], task: Task | None = None) -> Iterator[Story]:
    """The stories of one file, in whichever layout its first lines show."""
    head, lines = tables.peek(lines)
    parser = marked_layout(head) or _from_text
    if parser is _from_text and head and _has_paragraphs(head):
        is_wrapped = not mostly(ends_sentence(MASK.sub(".", line.text)) for line in head)
        parser = functools.partial(_from_paragraphs, is_wrapped)
    return parser(lines, task)


def story_files(path: str) -> list[Path]:
    """As `data_files`, and the stem that a SEG pair shares names that pair."""
    is_stem = not Path(path).expanduser().exists() and Path(f"{path}.post").expanduser().exists()
    return tables.data_files(f"{path}.post" if is_stem else path)


def marked_layout(head: Sequence[Line]) -> Parser | None:
    """The parser for a file that starts with `head`, or None if that is unmarked prose."""
    if head and _JSON.match(head[0].text):
        return _from_json
    labels = [line for line in head if not ends_sentence(line.text)]
    if header := tables.find_header(labels, lambda names: bool(_FOREIGN_COLUMNS.keys() & names)):
        kind = next(kind for name, kind in _FOREIGN_COLUMNS.items() if name in header.columns)
        raise UserError(f"{header.line.where}: this is a table of {kind}; name a file of stories")
    for known in (_has_sentence_columns, lambda names: "story" in names):
        if header := tables.find_header(labels, known):
            return functools.partial(_from_table, header)
    if any(MASK.search(line.text) for line in head):
        return _from_text
    for delimiter in tables.DELIMITERS:
        rows = [tables.split_cells(line.text, delimiter) for line in head]
        # Prose has commas too, but not after full stops.
        is_row = [
            len(row) > 1 and (delimiter == "\t" or mostly(map(ends_sentence, row[:-1])))
            for row in rows
        ]
        if mostly(is_row):
            _check_sentence_columns(head[0], rows)
            return functools.partial(_from_rows, delimiter)
    return None


def _from_text(lines: Iterable[Line], task: Task | None) -> Iterator[Story]:
    for line in tables.filled(lines):
        tables.read_as(line, "text, a story on each line")
        yield from_text(line, task)


def from_text(line: Line, task: Task | None) -> Story:
    if task and not MASK.search(line.text):
        raise UserError(
            f"{line.where}: nothing to write in {clean(line.text)[:50]!r}; add [MASK] where "
            "two sentences are missing, or [MASK:n] where n are"
        )
    return _story(line, *_parse_text(line.text, line))


def _has_paragraphs(head: Sequence[Line]) -> bool:
    """Whether blank lines, not line ends, part the stories: most lines are too little for one."""
    has_blank_lines = head[-1].number - head[0].number >= len(head)
    is_part = (
        not ends_sentence(MASK.sub(".", line.text)) or len(split_sentences(line.text)) < 2
        for line in head
    )
    return has_blank_lines and mostly(is_part)


def _from_paragraphs(is_wrapped: bool, lines: Iterable[Line], task: Task | None) -> Iterator[Story]:
    for is_filled, group in itertools.groupby(lines, key=lambda line: bool(line.text.strip())):
        if is_filled:
            first, *others = group
            tables.read_as(first, "text, with blank lines between the stories")
            texts = [clean(line.text) for line in (first, *others)]
            story = from_text(first._replace(text=" ".join(texts)), task)
            if not is_wrapped:
                # A line's end is a sentence's, full stop or not.
                cells = [cell for text in texts for cell in _parse_text(text, first)[0]]
                story = _story(first, *_parse_cells(cells, first))
            yield story


def _from_json(lines: Iterable[Line], task: Task | None) -> Iterator[Story]:
    for line in tables.filled(lines):
        tables.read_as(line, "JSON lines")
        yield from_record(line, tables.parse_json(line), task)


def from_record(line: Line, record: Mapping[str, Any], task: Task | None) -> Story:
    record = tables.by_column(record)
    story, slots = record.get("story"), record.get("missing")
    name = record.get("id", record.get("storyid"))
    if isinstance(story, str):
        sentences, missing = _parse_text(clean(story), line)
    elif isinstance(story, list | tuple) and all(isinstance(t, str | None) for t in story):
        sentences, missing = _parse_cells([text or "" for text in story], line)
    elif story is None and _has_sentence_columns(record):
        cells = [str(record[column] or "") for column in _sentence_columns(line, record)]
        sentences, missing = _parse_row(cells, line, task)
    else:
        raise UserError(
            f'{line.where}: no story among the keys {list(record)!s:.80}; give "story" as '
            "a list of sentences or as one string"
        )
    if slots is not None:
        allowed = range(1, len(sentences) + 1)
        if not isinstance(slots, list | tuple) or any(
            type(slot) is not int or slot not in allowed for slot in slots
        ):
            raise UserError(
                f'{line.where}: "missing" is {slots!r:.40}; '
                f"give a list of sentence numbers from 1 to {len(sentences)}"
            )
        missing = sorted({*missing, *(slot - 1 for slot in slots)})
    found = _story(line, sentences, missing, "" if name is None else str(name))
    if task and record.get("rules"):
        return dataclasses.replace(found, steering=from_entries(line.where, record["rules"]))
    return found


def _sentence_columns(line: Line, names: Iterable[str]) -> list[str]:
    matches = filter(None, map(_SENTENCE_COLUMN.fullmatch, names))
    numbered = sorted((int(match[1]), match[0]) for match in matches)
    numbers = [number for number, _ in numbered]
    if numbers not in (list(range(len(numbers))), list(range(1, len(numbers) + 1))):
        raise UserError(
            f"{line.where}: the sentence columns are numbered {numbers}; "
            "number them from 1 and leave none out"
        )
    return [column for _, column in numbered]


def _from_table(header: Header, lines: Iterable[Line], task: Task | None) -> Iterator[Story]:
    columns = _sentence_columns(header.line, header.columns)
    for line, row in tables.read_table(lines, header):
        cells = [row[column] for column in columns]
        slots = _parse_row(cells, line, task) if cells else _parse_text(clean(row["story"]), line)
        yield _story(line, *slots, clean(row.get("storyid") or row.get("id", "")))


def _from_rows(delimiter: str, lines: Iterable[Line], task: Task | None) -> Iterator[Story]:
    first: list[str] = []
    for line, cells in tables.read_rows(lines, delimiter):
        tables.read_as(line, f"rows of sentences between {delimiter!r}, with no header")
        first = first or cells
        found, expected = len(tables.trimmed(cells)), len(tables.trimmed(first))
        if len(cells) != len(first) and found != expected:
            raise UserError(
                f"{line.where}: {found} cells, but the first row has {expected}; give every row "
                "as many, or use JSON lines for stories of different lengths"
            )
        # Without a header, a column that is empty in the first row is only padding.
        yield _story(line, *_parse_row(cells[: max(found, expected)], line, task))


def _from_seg(post: Path) -> Iterator[Story]:
    response = _sibling(post, ".response")
    lines: Iterable[Line] = tables.filled(tables.read_lines(post))
    endings: Iterable[str] = itertools.repeat("")
    if response.exists():
        lines = list(lines)
        endings = [line.text for line in tables.filled(tables.read_lines(response))]
        if len(lines) != len(endings):
            raise UserError(
                f"{post}: {len(lines)} stories, but {response.name} has {len(endings)} endings; "
                "give each story its ending on the same line"
            )
    for line, ending in zip(lines, endings, strict=False):
        tables.read_as(line, "SEG's four sentences, with the endings in the .response file")
        given = [detokenize(cell) for cell in line.text.split("\t") if cell.strip()]
        if len(given) != _SEG_GIVEN:
            raise UserError(
                f"{line.where}: {len(given)} cells; give {_SEG_GIVEN} sentences with tabs between"
            )
        yield _story(line, [*given, detokenize(ending)], [_SEG_GIVEN])


def _sibling(file: Path, suffix: str) -> Path:
    return file.with_suffix(suffix.upper() if file.suffix.isupper() else suffix)


def _parse_text(text: str, line: Line) -> tuple[list[str], list[int]]:
    return parse_masked(text, line.where) if MASK.search(text) else (split_sentences(text), [])


def _parse_row(cells: list[str], line: Line, task: Task | None) -> tuple[list[str], list[int]]:
    """Empty cells at the end shorten a story, except that a SEG prompt's first is its ending."""
    return _parse_cells(cells[: len(tables.trimmed(cells)) + (task == "seg")], line)


def _parse_cells(cells: list[str], line: Line) -> tuple[list[str], list[int]]:
    if any(MASK.search(cell) for cell in cells):
        raise UserError(
            f"{line.where}: [MASK] in a list of sentences; leave missing sentences empty instead"
        )
    sentences = [clean(cell) for cell in cells]
    return sentences, [slot for slot, text in enumerate(sentences) if not text]


def _story(line: Line, sentences: list[str], missing: list[int], name: str = "") -> Story:
    name = name or f"{line.path.name}:{line.number}"
    story = Story(name, tuple(sentences), tuple(missing), line.where)
    if not story.without_gold().key:
        raise UserError(f"{line.where}: no sentence is given; write at least one")
    if len(sentences) < 2:
        raise UserError(
            f"{line.where}: {sentences[0][:50]!r} is not a story of two or more sentences; write "
            "a whole story on each line, or a table with the header sentence1,sentence2,..."
        )
    return story


def _has_sentence_columns(names: Collection[str]) -> bool:
    return sum(bool(_SENTENCE_COLUMN.fullmatch(name)) for name in names) > 1


def _check_sentence_columns(first: Line, rows: list[list[str]]) -> None:
    """Keeps ids, titles, unknown headers and other tables from being taken for sentences."""
    columns = itertools.zip_longest(*rows, fillvalue="")
    parts = {f"column {number}": cells for number, cells in enumerate(columns, start=1)}
    for part, cells in {"this row": rows[0], **parts}.items():
        others = [not ends_sentence(c) or len(split_sentences(c)) > 1 for c in cells if c.strip()]
        if mostly(others):
            raise UserError(
                f"{first.where}: {part} does not hold a sentence in each cell; if these are "
                "stories, add a header that names the columns sentence1, sentence2, ..."
            )
