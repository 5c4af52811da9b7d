"""The `score` command: any system's outputs and their references, read from files."""

import logging
import statistics
from collections.abc import Sequence

from coins_jax.core import tables
from coins_jax.core.errors import UserError
from coins_jax.core.sentences import clean, split_sentences
from coins_jax.core.tables import Line
from coins_jax.data.masks import MASK
from coins_jax.data.records import Story, Task
from coins_jax.data.stories import require_whole, with_task_gap
from coins_jax.data.story_files import marked_layout, parse_lines, parse_stories, story_files
from coins_jax.metrics import score

# Both tasks give at least this many sentences of a five-sentence story.
_GIVEN_SENTENCES = 3

_log = logging.getLogger(__name__)


def score_files(task: Task, hypotheses: str, references: str) -> dict[str, float]:
    """Scores the outputs in one file against the references in another, paired by order."""
    if hypotheses == references == "-":
        raise UserError("hypotheses and references are both standard input; name a file for one")
    written = _read_hypotheses(hypotheses)
    gold = _read_references(references, task, written)
    if not gold:
        raise UserError(f"{references}: holds no references; give one a line, or a file of stories")
    if len(written) < len(gold) or any(written[len(gold) :]):
        raise UserError(
            f"{hypotheses}: {len(written)} outputs, but {references} has {len(gold)} references; "
            "give one output for each, with an empty line for an empty output"
        )
    return score(task, written[: len(gold)], gold)


def _read_hypotheses(path: str) -> list[str]:
    lines = [line for file in tables.data_files(path) for line in tables.read_lines(file)]
    filled = list(tables.filled(lines))
    if filled and filled[0].text.lstrip().startswith("{"):
        return [_generated(line) for line in filled]
    for line in filled:
        if MASK.search(line.text):
            raise UserError(
                f"{line.where}: an output holds [MASK]; give the written sentences only"
            )
    return [clean(line.text) for line in lines]


def _generated(line: Line) -> str:
    generated = tables.parse_json(line).get("generated")
    sentences = [generated] if isinstance(generated, str) else generated
    if not isinstance(sentences, list) or not all(isinstance(text, str) for text in sentences):
        raise UserError(f'{line.where}: no "generated" sentences; give the output of `complete`')
    return clean(" ".join(sentences))


def _read_references(path: str, task: Task, written: Sequence[str]) -> list[str]:
    files = story_files(path)
    lines = [line for file in files for line in tables.read_lines(file)]
    texts = tables.trimmed([clean(line.text) for line in lines])
    is_prose = texts and written and _sentences(texts) - _sentences(written) >= _GIVEN_SENTENCES
    is_seg = files[0].suffix.lower() == ".post"
    if is_prose or is_seg or marked_layout(tables.peek(lines)[0]):
        _log.info("%s: read as stories; their missing sentences are the references", path)
        # A single file may be a pipe, which cannot be read again.
        stories = parse_stories(files) if is_seg or len(files) > 1 else parse_lines(lines)
        return [_gold(story, task) for story in stories]
    if "" in texts:
        raise UserError(
            f"{lines[texts.index('')].where}: the reference is empty; "
            "fill it in, or remove this line and the output that goes with it"
        )
    return texts


def _gold(story: Story, task: Task) -> str:
    """The sentences that `complete` would be asked to write."""
    return " ".join((require_whole(story) if story.missing else with_task_gap(story, task)).gold)


def _sentences(texts: Sequence[str]) -> float:
    return statistics.median(len(split_sentences(text)) for text in texts)
