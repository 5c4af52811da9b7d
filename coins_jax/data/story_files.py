"""The layouts of story files: telling them apart and parsing each."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence

from coins_jax.core.errors import UserError
from coins_jax.core.io import prose, reading, tables
from coins_jax.core.io.reading import Line, Path
from coins_jax.core.io.tables import Row, mostly
from coins_jax.core.text.sentences import clean, detokenize, ends_sentence, split_sentences
from coins_jax.data.masks import MASK, parse_masked
from coins_jax.data.records import Story, Task
from coins_jax.data.steering import with_entries

_FOREIGN_COLUMNS = {
    "selectedsentence": "GLUCOSE rules",
    "inputsentence1": "Story Cloze questions",
    "premise": "choice questions",
}
_SEG_GIVEN = 4


def parse_stories(files: Sequence[Path], task: Task | None = None) -> Iterator[Story]:
    """The stories of `story_files`, each with only the gaps that its file marks.

    `task` is that of the prompts being read, or None when whole stories are.
    """
    for file in files:
        if file.suffix.lower() == ".post":
            yield from _from_seg(file)
        elif file.suffix.lower() != ".response":
            yield from parse_lines(reading.read_lines(file), task)
        elif (post := _sibling(file, ".post")) not in files:
            if not post.exists():
                raise UserError(f"{file}: holds only endings; put {post.name} beside it")
            yield from _from_seg(post)


def parse_lines(lines: Iterable[Line], task: Task | None = None) -> Iterator[Story]:
    """The stories of one file, in whichever layout its first lines show."""
    head, lines = prose.open_text(lines)
    if (stories := from_cells(head, lines, task)) is not None:
        return stories
    return (from_passage(passage, task) for passage in prose.passages(lines))


def story_files(path: str) -> list[Path]:
    """As `data_files`, and the stem that a SEG pair shares names that pair."""
    is_stem = not Path(path).expanduser().exists() and Path(f"{path}.post").expanduser().exists()
    return reading.data_files(f"{path}.post" if is_stem else path)


def files_read(path: str) -> list[Path]:
    """`story_files`, and the other half of each SEG pair."""
    files = story_files(path)
    halves = (file for file in files if file.suffix.lower() in (".post", ".response"))
    return files + [_sibling(file, half) for file in halves for half in (".post", ".response")]


def from_cells(
    head: Sequence[Line], lines: Iterable[Line], task: Task | None
) -> Iterator[Story] | None:
    """The stories of a table or of JSON lines, or None if `head` starts a file of prose."""
    if header := tables.find_header(head, lambda names: bool(_FOREIGN_COLUMNS.keys() & names)):
        kind = next(kind for name, kind in _FOREIGN_COLUMNS.items() if name in header.columns)
        raise UserError(f"{header.line.where}: this is a table of {kind}; name a file of stories")
    for known in (_has_sentence_columns, lambda names: "story" in names or "text" in names):
        if rows := tables.named_rows(head, lines, known):
            return (from_row(row, task) for row in rows)
    if any(MASK.search(line.text) for line in head):
        return None
    for delimiter in tables.DELIMITERS:
        cells = [tables.split_cells(line.text, delimiter) for line in head]
        # Prose has commas too, but not after full stops.
        is_row = [
            len(row) > 1 and (delimiter == "\t" or mostly(map(ends_sentence, row[:-1])))
            for row in cells
        ]
        if mostly(is_row):
            _check_sentence_columns(head[0], cells)
            return _without_header(lines, delimiter, max(map(len, cells)), task)
    return None


def from_passage(passage: prose.Passage, task: Task | None) -> Story:
    line, parts = passage
    if task and not any(map(MASK.search, parts)):
        raise UserError(
            f"{line.where}: nothing to write in {clean(parts[0])[:50]!r}; add [MASK] where "
            "two sentences are missing, or [MASK:n] where n are"
        )
    if len(parts) == 1:
        return _story(line, *_parse_text(parts[0], line))
    cells = [cell for part in parts for cell in _parse_text(clean(part), line)[0]]
    return _story(line, *_parse_cells(cells, line))


def from_row(row: Row, task: Task | None) -> Story:
    if _has_sentence_columns(row.fields):
        sentences, missing = _parse_row(row.numbered("sentence"), row.line, task)
    elif (cells := row.items("story", "text", "sentences")) is not None:
        sentences, missing = _parse_cells(cells, row.line)
    else:
        sentences, missing = _parse_text(row.required("story", "text"), row.line)
    if row.text("missing") or row.items("missing"):
        slots = {str(slot + 1): slot for slot in range(len(sentences))}
        numbers = row.items("missing") or row.text("missing").strip("[]").replace(",", " ").split()
        if not slots.keys() >= {*numbers}:
            raise UserError(
                f'{row.where}: "missing" is {row.raw("missing")!r:.40}; '
                f"give a list of sentence numbers from 1 to {len(sentences)}"
            )
        missing = sorted({*missing, *(slots[number] for number in numbers)})
    story = _story(row.line, sentences, missing, row.id("storyid", "id"))
    if task and (rules := row.raw("rules")) and not isinstance(rules, float):
        return with_entries(story, row.line, rules)
    return story


def _without_header(
    lines: Iterable[Line], delimiter: str, width: int, task: Task | None
) -> Iterator[Story]:
    for line, cells in tables.read_cells(lines, delimiter):
        reading.read_as(line, f"rows of sentences between {delimiter!r}, with no header")
        cells = tables.trimmed(list(map(tables.cell_text, cells)))
        if delimiter != "\t" and any(
            not ends_sentence(cell) and following[:1].islower()
            for cell, following in itertools.pairwise(cells)
        ):
            raise UserError(
                f"{line.where}: a sentence is split into cells; put quotation marks around cells "
                f"that contain {delimiter!r}"
            )
        yield _story(line, *_parse_row(cells + [""] * (width - len(cells)), line, task))


def _from_seg(post: Path) -> Iterator[Story]:
    response = _sibling(post, ".response")
    lines: Iterable[Line] = reading.filled(reading.read_lines(post))
    endings: Iterable[str] = itertools.repeat("")
    if response.exists():
        lines = list(lines)
        endings = [line.text for line in reading.filled(reading.read_lines(response))]
        if len(lines) != len(endings):
            raise UserError(
                f"{post}: {len(lines)} stories, but {response.name} has {len(endings)} endings; "
                "give each story its ending on the same line"
            )
    for line, ending in zip(lines, endings, strict=False):
        reading.read_as(line, "SEG's four sentences, with the endings in the .response file")
        given = [detokenize(cell) for cell in line.text.split("\t") if cell.strip()]
        if len(given) != _SEG_GIVEN:
            raise UserError(
                f"{line.where}: {len(given)} cells; give {_SEG_GIVEN} sentences with tabs between"
            )
        yield _story(line, [*given, detokenize(ending)], [_SEG_GIVEN])


def _sibling(file: Path, suffix: str) -> Path:
    return file.with_suffix(suffix.upper() if file.suffix.isupper() else suffix)


def _parse_text(text: str, line: Line) -> tuple[list[str], list[int]]:
    text = prose.bare(text)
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
    story = Story(name or line.name, tuple(sentences), tuple(missing), line.where)
    if not story.without_gold().key:
        raise UserError(f"{line.where}: no sentence is given; write at least one")
    if len(sentences) < 2:
        raise UserError(
            f"{line.where}: {sentences[0][:50]!r} is not a story of two or more sentences; write "
            "a whole story on each line, or a table with the header sentence1,sentence2,..."
        )
    return story


def _has_sentence_columns(names: Collection[str]) -> bool:
    return len(tables.numbered_columns(names, "sentence")) > 1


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
