"""Stories for training and evaluation, prompts for completion, and each task's gap."""

import dataclasses
import random
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from coins_jax.core.errors import UserError
from coins_jax.core.io import reading
from coins_jax.core.io.prose import Passage
from coins_jax.core.io.tables import Row
from coins_jax.data.records import Story, Task
from coins_jax.data.story_files import from_passage, from_row, parse_stories, story_files

if TYPE_CHECKING:
    from coins_jax.settings import Settings


def read_stories(path: str) -> list[Story]:
    """The stories of a file or folder, each with all of its sentences."""
    reading.require_fits(files := story_files(path))
    return [require_whole(story) for story in _not_empty(path, parse_stories(files))]


def read_prompts(path: str, task: Task) -> Iterator[Story]:
    """The stories to complete, lazily. One that marks no gap of its own gets that of `task`."""
    return (_as_prompt(story, task) for story in read_any(path, task))


def from_item(line: reading.Line, item: Any, task: Task | None) -> Story:
    """A text or a record that a program passed in; with `task`, as `read_prompts` gives it."""
    if isinstance(item, str):
        story = from_passage(Passage(line, [item]), task)
    elif isinstance(item, Mapping):
        story = from_row(Row.of(line, item), task)
    else:
        raise UserError(
            f'{line.where}: {item!r:.40} is no story; give a text or {{"story": [...]}}'
        )
    return _as_prompt(story, task) if task else story


def _as_prompt(story: Story, task: Task) -> Story:
    return story if story.missing else with_task_gap(story, task)


def with_gaps(story: Story, settings: "Settings") -> Story:
    """Hides the sentences that a training or dev story teaches to write."""
    if settings.data.gaps == "task":
        return with_task_gap(story, settings.task)
    if story.missing:
        return story
    rng, length = random.Random(f"{settings.data.split_seed} {story.key}"), len(story.sentences)
    hidden = rng.sample(range(length), rng.randint(1, (length + 1) // 2))
    return dataclasses.replace(story, missing=tuple(sorted(hidden)))


def with_task_gap(story: Story, task: Task) -> Story:
    """Hides the sentences that `task` writes, unless the story has a gap of that kind already."""
    length = len(story.sentences)
    if task == "seg":
        has_gap = story.missing == (length - 1,)
        shortest, gap = 2, range(length - 1, length)
    else:
        has_gap = story.missing != tuple(range(length - len(story.missing), length))
        shortest, gap = 4, range(2, length - 1)
    if has_gap:
        return story
    if length < shortest:
        raise UserError(
            f"{story.where}: task {task} needs stories of at least {shortest} sentences and this "
            f"one has {length}; lengthen or remove it"
        )
    return dataclasses.replace(require_whole(story), missing=tuple(gap))


def story_to_json(story: Story) -> dict[str, Any]:
    """The JSON line that reads back as `story`."""
    missing = [slot + 1 for slot in story.missing]
    return {"id": story.id, "story": list(story.sentences), "missing": missing}


def read_any(path: str, task: Task | None = None) -> Iterator[Story]:
    """One or more stories, lazily, each with only the gaps that its file marks."""
    yield from _not_empty(path, parse_stories(story_files(path), task))


def _not_empty(path: str, stories: Iterator[Story]) -> Iterator[Story]:
    first = next(stories, None)
    if first is None:
        raise UserError(f"{path}: holds no stories; name a file with one story a line or row")
    yield first
    yield from stories


def require_whole(story: Story) -> Story:
    """`story`, provided that it holds the gold of every missing sentence."""
    if "" in story.sentences:
        raise UserError(
            f"{story.where}: sentence {story.sentences.index('') + 1} is not given, and whole "
            "stories are needed here; supply it in its cell, after a tab or in the .response file"
        )
    return story
