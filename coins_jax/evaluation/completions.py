"""Any system's completed stories, and their gold, as the judge and the studies read them."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from coins_jax.core.errors import UserError
from coins_jax.core.io import files, prose, reading, tables
from coins_jax.core.io.reading import Line
from coins_jax.core.io.tables import Row
from coins_jax.core.text.sentences import clean, split_sentences
from coins_jax.core.workflow.stages import CONFIG, PREDICTIONS
from coins_jax.data.records import RELATIONS, Relation, Story
from coins_jax.data.story_files import from_row

_MARKED = re.compile(r"\[\[(.*?)\]\]")
_HOW = 'give the output of `complete`, put [[ ]] around them, or number them under "missing"'


class Rules(NamedTuple):
    """One set of the step that wrote `slot`."""

    slot: int
    relation: Relation
    texts: Sequence[str]
    # By the user, and not by the rule model.
    is_given: bool = False


class Completed(NamedTuple):
    # Its missing slots hold what was written.
    story: Story
    rules: Sequence[Rules] = ()

    @property
    def marked(self) -> str:
        sentences = enumerate(self.story.sentences)
        return " ".join(f"[[{s}]]" if slot in self.story.missing else s for slot, s in sentences)

    @property
    def prompt(self) -> str:
        """The same for every system's completion of one story."""
        return repr((self.story.without_gold().key, self.story.missing, len(self.story.missing)))


def source_files(path: str) -> list[reading.Path]:
    """Of a workdir, its test stories' completions."""
    is_workdir = (files.named(path) / CONFIG).is_file()
    return reading.data_files(str(files.named(path) / PREDICTIONS) if is_workdir else path)


def read_completed(path: str) -> list[Completed]:
    reading.require_fits(sources := source_files(path))
    if not (found := [each for file in sources for each in _parse(file)]):
        raise UserError(f"{path}: holds no stories; name the output of `complete`")
    return found


def _parse(file: reading.Path) -> Iterator[Completed]:
    head, lines = prose.open_text(reading.read_lines(file))
    known = {"story", "text", "sentence1"}
    if rows := tables.named_rows(head, lines, lambda names: not known.isdisjoint(names)):
        return map(_from_row, rows)
    return (_from_marked(line, " ".join(parts)) for line, parts in prose.passages(lines))


def from_item(line: Line, item: Any) -> Completed:
    """A text or a record that a program passed in."""
    return _from_marked(line, item) if isinstance(item, str) else _from_row(Row.of(line, item))


def _from_row(row: Row) -> Completed:
    name, cells = row.id("storyid", "id"), row.items("story", "text") or row.numbered("sentence")
    if any(map(_MARKED.search, cells or [row.text("story", "text")])):
        return _from_marked(row.line, " ".join(cells) or row.text("story", "text"), name)
    if row.raw("steps") is not None:
        return _from_steps(row, Story(name or row.line.name, tuple(cells), (), row.where))
    if not (row.text("missing") or row.items("missing")):
        raise UserError(f"{row.where}: cannot tell which sentences were written; {_HOW}")
    return Completed(from_row(row, None))


def _from_steps(row: Row, story: Story) -> Completed:
    steps, rules, missing = row.raw("steps"), [], set()
    if isinstance(steps, str):
        steps = reading.parse_json(row.line._replace(text=steps))
    slots = {str(slot + 1): slot for slot in range(len(story.sentences))}
    for step in (Row.of(row.line, each) for each in (steps if isinstance(steps, list) else ())):
        if (slot := slots.get(step.text("position").removesuffix(".0"))) is None:
            raise UserError(f'{row.where}: a step\'s "position" is no sentence of "story"; {_HOW}')
        missing.add(slot)
        for relation in RELATIONS:
            texts = tuple(filter(None, step.items(relation) or [step.text(relation)]))
            rules.append(Rules(slot, relation, texts, relation in (step.items("given") or ())))
    return _checked(dataclasses.replace(story, missing=tuple(sorted(missing))), rules)


def _from_marked(line: Line, text: str, name: str = "") -> Completed:
    sentences: list[str] = []
    missing: list[int] = []
    for at, part in enumerate(_MARKED.split(clean(prose.bare(text)))):
        if "[[" in part or "]]" in part:
            raise UserError(f"{line.where}: [[ and ]] do not pair up; close each mark")
        found = split_sentences(part) or [""] * (at % 2)
        missing += range(len(sentences), len(sentences) + len(found)) if at % 2 else ()
        sentences += found
    return _checked(Story(name or line.name, tuple(sentences), tuple(missing), line.where))


def _checked(story: Story, rules: Sequence[Rules] = ()) -> Completed:
    if not story.missing:
        raise UserError(f"{story.where}: cannot tell which sentences were written; {_HOW}")
    if not story.without_gold().key:
        raise UserError(f"{story.where}: no sentence is given; mark only those that were written")
    return Completed(story, rules)


def gold_of(completed: Sequence[Completed], whole: Sequence[Story]) -> list[str]:
    """What the authors wrote in each story's gaps. Stories are found by their given sentences."""

    @functools.cache
    def by_given(length: int, missing: tuple[int, ...]) -> Mapping[str, str]:
        alike = (story for story in whole if len(story.sentences) == length)
        gapped = (dataclasses.replace(story, missing=missing) for story in alike)
        return {story.without_gold().key: " ".join(story.gold) for story in gapped}

    def gold(story: Story) -> str:
        if found := by_given(len(story.sentences), story.missing).get(story.without_gold().key):
            return found
        raise UserError(f"{story.where}: this story is not among the references; name its file")

    return [gold(each.story) for each in completed]


def gaps(story: Story) -> list[range]:
    """Each run of missing slots."""
    runs = itertools.groupby(enumerate(story.missing), lambda pair: pair[1] - pair[0])
    slots = ([slot for _, slot in run] for _, run in runs)
    return [range(run[0], run[-1] + 1) for run in slots]


def copying_neighbours(story: Story) -> Story:
    """The story with each gap filled by the given sentence that is nearest."""
    given = [slot for slot in range(len(story.sentences)) if slot not in story.missing]
    nearest = (min(given, key=lambda at: abs(at - slot)) for slot in range(len(story.sentences)))
    return dataclasses.replace(story, sentences=tuple(story.sentences[at] for at in nearest))
