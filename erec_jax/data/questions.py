"""Choice questions: COPA, SuperGLUE's COPA, e-CARE, Story Cloze and users' own files."""

import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from coins_jax.core.errors import UserError
from coins_jax.core.io import reading, tables
from coins_jax.core.io.prose import sentences_of
from coins_jax.core.io.reading import Line
from coins_jax.core.io.tables import Row, named_rows
from coins_jax.core.text.leaks import text_key
from erec_jax.data.records import Direction, Question, Task

_CHOICES: tuple[str, ...] = ("choice", "hypothesis", "alternative", "a", "option", "ending")
_CHOICES += ("randomfifthsentencequiz", "sentencequiz")
_CHOICE_LISTS = ("choices", "options", "endings")
# Social IQa's. Its `question` is free text, and its answers are in a file of their own.
_LETTERED, _LABELS = ("answera", "answerb", "answerc"), "-labels.lst"
_CONTEXT = ("inputsentence", "sentence")
_ANSWERS = ("answer", "mostplausiblealternative", "answerrightending")
_DIRECTIONS: dict[str, Direction] = {"cause": "cause", "effect": "effect"}
# With these beside it, `label` is SuperGLUE's or e-CARE's and counts from 0.
_PUBLISHED = ({"question", "idx"}, {"askfor", "hypothesis1"})
# SuperGLUE's test file on the Hugging Face hub marks a withheld label with -1.
_UNLABELLED = ("", "-1")
COLUMNS = "premise, choice1, choice2, asks_for and answer"


def has_choices(names: Collection[str]) -> bool:
    firsts = (*_CHOICE_LISTS, _LETTERED[0], *(f"{stem}1" for stem in _CHOICES))
    return any(name in names for name in firsts)


def is_story(row: Row) -> bool:
    return not row.text("premise", "context") and bool(row.numbered(*_CONTEXT))


def _choices(row: Row) -> list[str]:
    found = row.items(*_CHOICE_LISTS) or row.numbered(*_CHOICES) or [*map(row.text, _LETTERED)]
    return tables.trimmed(found)


def without_labels(files: Sequence[reading.Path]) -> list[reading.Path]:
    """A file of labels is read with the questions beside it."""
    return [file for file in files if not file.name.endswith(_LABELS)] or list(files)


def with_labels(rows: Iterable[Row], file: reading.Path) -> Iterator[Row]:
    """With the answers in `NAME-labels.lst`, if that lies beside `NAME.jsonl`."""
    if not (labels := file.parent / f"{file.stem}{_LABELS}").exists():
        yield from rows
        return
    for row, label in itertools.zip_longest(rows, reading.filled(reading.read_lines(labels))):
        if row is None or label is None:
            found = "more" if label else "fewer"
            raise UserError(f"{labels}: {found} answers than {file.name} has questions; match them")
        if (answer := _whole(label.text.strip())) not in map(str, range(1, len(_choices(row)) + 1)):
            raise UserError(f"{label.where}: {answer!r:.40} is no choice's number; count from 1")
        yield row._replace(fields=row.fields | {"answer": answer})


def read_questions(path: str, task: Task, *, answers: bool = True) -> Iterator[Question]:
    """The questions of a file or folder. Without `answers`, any in the file are not looked at."""
    count = 0
    files = without_labels(reading.data_files(path))
    if answers:
        reading.require_fits(files)
    for file in files:
        head, lines = reading.peek(reading.read_lines(file))
        rows = question_rows(head, lines)
        if head and rows is None:
            raise UserError(f"{head[0].where}: no header of questions; name the columns {COLUMNS}")
        labelled = with_labels(rows or (), file) if answers else rows or ()
        for question in parse_questions(labelled, task, answers=answers):
            count += 1
            yield question
    if not count:
        raise UserError(f"{path}: holds no questions; give it rows of {COLUMNS}")


def question_rows(head: Sequence[Line], lines: Iterable[Line]) -> Iterator[Row] | None:
    return named_rows(head, lines, has_choices) or _unnamed_rows(head, lines)


def _unnamed_rows(head: Sequence[Line], lines: Iterable[Line]) -> Iterator[Row] | None:
    """With no header, the word cause or effect shows where a row's choices end."""

    def direction(cells: Sequence[str]) -> int:
        return next((at for at, c in enumerate(cells) if c.strip().lower() in _DIRECTIONS), 0)

    def row(line: Line, cells: list[str]) -> Row:
        cells, at = tables.trimmed(cells), direction(cells)
        if at < 3 or len(cells) > at + 2 or not text_key(cells[0]).strip("0123456789"):
            raise UserError(f"{line.where}: cannot tell the cells apart; add a header of {COLUMNS}")
        reading.read_as(line, "rows of premise, choices, direction and answer, with no header")
        names = ["premise", *(f"choice{n}" for n in range(1, at)), "asks_for", "answer"]
        return Row.of(line, dict(zip(names, cells, strict=False)))

    for delimiter in tables.DELIMITERS:
        rows = [cells for line in head if (cells := tables.split_cells(line.text, delimiter))]
        if tables.mostly(direction(cells) >= 3 and " " in cells[0].strip() for cells in rows):
            return itertools.starmap(row, tables.read_cells(lines, delimiter))
    return None


def from_item(line: Line, item: Any, task: Task) -> Question:
    """A record that a program passed in. Its alternatives may be one list, `choices`."""
    if not isinstance(item, Mapping):
        raise UserError(
            f"{line.where}: {item!r:.40} is no question; give a dictionary of {COLUMNS}"
        )
    return _question(Row.of(line, item), task, None)


def parse_questions(rows: Iterable[Row], task: Task, *, answers: bool = True) -> Iterator[Question]:
    if not answers:
        return (_question(row, task, None) for row in rows)
    rows = list(rows)
    base = _label_base(rows)
    return (_question(row, task, base) for row in rows)


def require_answers(questions: Iterable[Question]) -> None:
    for question in questions:
        if question.answer is None:
            raise UserError(f"{question.where}: no answer; give one in `answer`, counted from 1")


def question_to_json(question: Question) -> dict[str, Any]:
    """The question in the users' own layout."""

    def numbered(stem: str, texts: Iterable[str]) -> dict[str, str]:
        return {f"{stem}{number}": text for number, text in enumerate(texts, start=1)}

    is_story = len(question.context) > 1
    return {
        "id": question.name,
        **(numbered("sentence", question.context) if is_story else {"premise": question.premise}),
        **numbered("choice", question.choices),
        "asks_for": question.asks_for,
        "answer": None if question.answer is None else question.answer + 1,
    }


def _question(row: Row, task: Task, label_base: int | None) -> Question:
    listed = row.items("premise", "context") if task == "sct" else None
    premise, choices = "" if listed else row.text("premise", "context"), _choices(row)
    context = [premise] if premise else tables.trimmed(listed or row.numbered(*_CONTEXT))
    if premise and task == "sct":
        context = sentences_of(premise)
    if not all(context) or not text_key("".join(context)):
        raise UserError(f"{row.where}: the premise is missing or has an empty part; give {COLUMNS}")
    if len(choices) < 2 or not all(map(text_key, choices)):
        raise UserError(f"{row.where}: a choice is missing or empty; give choice1 and choice2")
    if not premise and task == "copa":
        raise UserError(f"{row.where}: a story with endings; that needs a model with task=sct")
    asks_for = row.text("asksfor", "askfor", "question") or ("effect" if task == "sct" else "")
    if _LETTERED[0] in row.fields and asks_for and asks_for.lower() not in _DIRECTIONS:
        # The question ends the premise, and each answer follows it.
        context, asks_for = [f"{' '.join(context)} {asks_for}"], "effect"
    if asks_for.lower() not in _DIRECTIONS:
        found = f"the direction is {asks_for!r:.40}" if asks_for else "no direction"
        raise UserError(f"{row.where}: {found}; write cause or effect in the column asks_for")
    return Question(
        id=row.text("id", "inputstoryid", "storyid", "index", "idx"),
        context=tuple(context),
        choices=tuple(choices),
        asks_for=_DIRECTIONS[asks_for.lower()],
        answer=None if label_base is None else _answer(row, len(choices), label_base),
        where=row.where,
    )


def _whole(text: str) -> str:
    """Spreadsheets and data frames may write 1 as 1.0."""
    return re.sub(r"[.,]0+$", "", text)


def _answer(row: Row, choices: int, label_base: int) -> int | None:
    answer = row.text(*_ANSWERS)
    text, base = (answer, 1) if answer else (row.text("label"), label_base)
    if text in _UNLABELLED:
        return None
    allowed = [str(number) for number in range(base, base + choices)]
    if _whole(text) not in allowed:
        raise UserError(
            f"{row.where}: the answer is {text!r:.40}; give the number of the right choice, "
            f"counted from {base}: {' or '.join(allowed)}"
        )
    return allowed.index(_whole(text))


def _label_base(rows: list[Row]) -> int:
    """What a column named `label` counts from. `answer` always counts from 1."""
    rows = [r for r in rows if r.text("label") not in _UNLABELLED and not r.text(*_ANSWERS)]
    if not rows or any(names <= rows[0].fields.keys() for names in _PUBLISHED):
        return 0
    from_zero = any(_whole(row.text("label")) == "0" for row in rows)
    from_one = any(_whole(row.text("label")) == str(len(_choices(row))) for row in rows)
    if from_zero == from_one:
        raise UserError(
            f"{rows[0].where}: cannot tell whether `label` counts from 0 or from 1; "
            "name the column `answer` and count from 1"
        )
    return int(from_one)
