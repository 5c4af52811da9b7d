"""The `score` command: reads any system's outputs and their references, and pairs them."""

import collections
import itertools
import logging
import re
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from coins_jax.core.errors import UserError
from coins_jax.core.io import prose, reading, tables
from coins_jax.core.io.reading import Line
from coins_jax.core.io.tables import Row
from coins_jax.core.text.leaks import text_key
from coins_jax.core.text.sentences import clean
from coins_jax.data.masks import MASK
from coins_jax.data.records import Story, Task
from coins_jax.data.stories import require_whole, with_task_gap
from coins_jax.data.story_files import from_cells, from_passage, parse_stories, story_files
from coins_jax.evaluation.metrics import score

logger = logging.getLogger(__name__)

# Plain text of this many sentences is a whole story, and not what is missing from one.
SHORTEST_STORY = 4
_REFERENCE = ("reference", "references")


class Entry(NamedTuple):
    """An output or a story's references, with whatever tells which story it is about."""

    where: str
    texts: Sequence[str]
    id: str = ""
    # The key of the story's given sentences.
    given: str = ""


def score_files(task: Task, hypotheses: str, *references: str) -> dict[str, float]:
    """Each file of `references` adds one or more to every output."""
    if [hypotheses, *references].count("-") > 1:
        raise UserError("standard input can be read only once; name a file for the others")
    written = list(_read_outputs(hypotheses))
    paired = [_pair(written, _read_references(path, task), hypotheses, path) for path in references]
    if len({*map(len, paired)}) > 1:
        raise UserError(f"{' and '.join(references)} differ in length; give each all stories")
    gold = [[text for entry in each for text in entry.texts] for each in zip(*paired, strict=True)]
    return score(task, [entry.texts[0] for entry in written[: len(gold)]], gold)


def _pair(written: list[Entry], gold: list[Entry], outputs: str, path: str) -> list[Entry]:
    """`gold` in the order of `written`: by the given sentences, by id, or else as it stands."""
    if len(written) < len(gold) or any(entry.texts[0] for entry in written[len(gold) :]):
        raise UserError(
            f"{outputs}: {len(written)} outputs, but {path} has {len(gold)} references; "
            "give one output for each, with an empty line for an empty output"
        )
    written = written[: len(gold)]
    if all(entry.given for entry in written + gold):
        return _by(lambda entry: entry.given, written, gold, f"story is not in {path}")
    ids = [entry.id for entry in written]
    # A reference with no id of its own is called FILE:LINE, as `complete` calls a story.
    has_own_ids = not all(entry.where.endswith(entry.id) for entry in gold)
    if all(ids) and (has_own_ids or sorted(ids) == sorted(entry.id for entry in gold)):
        return _by(lambda entry: entry.id, written, gold, f"id is not in {path}")
    if _are_out_of_order(ids):
        raise UserError(
            f"{outputs}: the outputs are not in the order of their ids, and {path} has no ids; "
            "sort them, or give the references as stories or as JSON lines of id and reference"
        )
    if all(ids):
        logger.warning(
            "%s has no ids, so its references are paired with the outputs in order", path
        )
    return gold


def _by(
    key: Callable[[Entry], str], written: list[Entry], gold: list[Entry], fault: str
) -> list[Entry]:
    waiting: dict[str, collections.deque[Entry]] = collections.defaultdict(collections.deque)
    for entry in gold:
        waiting[key(entry)].append(entry)
    paired = []
    for entry in written:
        if not waiting[key(entry)]:
            raise UserError(f"{entry.where}: this {fault}, or less often; give the same stories")
        paired.append(waiting[key(entry)].popleft())
    return paired


def _are_out_of_order(ids: Sequence[str]) -> bool:
    """Whether the ids are lines of one file, or count the stories, and do not rise."""
    matches = [re.fullmatch(r"(.*?)([0-9]{1,12})", each) for each in ids]
    stems, numbers = {m and m[1] for m in matches}, [int(m[2]) for m in matches if m]
    if len(stems) != 1 or not numbers:
        return False
    are_places = ids[0].rstrip("0123456789").endswith(":") or max(numbers) - min(numbers) < len(ids)
    return are_places and numbers != sorted(numbers)


def _read_outputs(path: str) -> Iterator[Entry]:
    for file in reading.data_files(path):
        head, lines = reading.peek(reading.read_lines(file))
        if rows := tables.named_rows(head, lines, lambda names: "generated" in names):
            yield from map(_generated, rows)
            continue
        for line in lines:
            if MASK.search(line.text):
                raise UserError(
                    f"{line.where}: an output holds [MASK]; give the written sentences only"
                )
            yield Entry(line.where, [clean(line.text)])


def _generated(row: Row) -> Entry:
    # The items of a JSON array of texts are called `text`.
    name = "text" if [*row.fields] == ["text"] else "generated"
    if (sentences := row.items(name)) is None:
        sentences = [row.required(name)]
    given = row.items("story") or []
    steps = row.raw("steps") if isinstance(row.raw("steps"), list) else []
    places = {str(step.get("position")) for step in steps if isinstance(step, dict)}
    kept = (text for at, text in enumerate(given, start=1) if str(at) not in places)
    key = text_key("".join(kept)) if len(places) == len(sentences) else ""
    return Entry(row.where, [clean(" ".join(sentences))], row.id("storyid", "id"), key)


def _read_references(path: str, task: Task) -> list[Entry]:
    """What a file holds is told from that file alone."""
    found = []
    for file in (files := story_files(path)):
        if file.suffix.lower() == ".post":
            found += [_gold(story, task) for story in parse_stories([file])]
        elif file.with_suffix(".post") not in files:
            found += _references_in(list(reading.read_lines(file)), task)
    if not found:
        raise UserError(f"{path}: holds no references; give one a line, or a file of stories")
    return found


def _references_in(lines: list[Line], task: Task) -> list[Entry]:
    head, unmarked = prose.open_text(lines)
    if not head:
        return []
    rows = tables.named_rows(head, lines, lambda names: not {*names}.isdisjoint(_REFERENCE))
    if rows and not (listed := list(rows))[0].fields.keys().isdisjoint(_REFERENCE):
        return [
            _reference(
                row.line, row.items(*_REFERENCE) or [row.text(*_REFERENCE)], row.id("storyid", "id")
            )
            for row in listed
        ]
    stories = from_cells(head, unmarked, None)
    if stories is None and _are_stories(passages := list(prose.passages(lines)), task):
        stories = (from_passage(passage, None) for passage in passages)
    if stories is not None:
        logger.info("%s: read as stories; their missing sentences are the references", head[0].path)
        return [_gold(story, task) for story in stories]
    filled = reversed([*itertools.dropwhile(lambda line: not line.text.strip(), reversed(lines))])
    return [_reference(line, [clean(line.text)]) for line in filled]


def _are_stories(passages: Sequence[prose.Passage], task: Task) -> bool:
    if any(MASK.search(part) for passage in passages for part in passage.parts):
        return True
    lengths = [sum(len(prose.sentences_of(part)) for part in parts) for _, parts in passages]
    length = statistics.median(lengths)
    # Long runs of lines are references with an empty one among them.
    if max(len(parts) for _, parts in passages) > 30:
        return False
    if task == "seg" and 2 <= length < SHORTEST_STORY and len(passages[0].parts) == 1:
        raise UserError(
            f"{passages[0].line.where}: cannot tell short stories from endings of several "
            'sentences; give JSON lines with "story" or with "reference"'
        )
    return length >= SHORTEST_STORY


def _reference(line: Line, texts: Sequence[str], name: str = "") -> Entry:
    if not all(texts):
        raise UserError(
            f"{line.where}: the reference is empty; "
            "fill it in, or remove this line and the output that goes with it"
        )
    return Entry(line.where, texts, name or line.name)


def _gold(story: Story, task: Task) -> Entry:
    """The sentences that `complete` would be asked to write."""
    story = require_whole(story) if story.missing else with_task_gap(story, task)
    return Entry(story.where, [" ".join(story.gold)], story.id, story.without_gold().key)
