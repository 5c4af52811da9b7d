"""Stories for training and evaluation, prompts for completion, and each task's gap."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from coins_jax.core.errors import UserError
from coins_jax.data.records import Story, Task
from coins_jax.data.story_files import parse_stories


def read_stories(path: str) -> list[Story]:
    """The stories of a file or folder, each with all of its sentences."""
    return [require_whole(story) for story in _at_least_one(path, None)]


def read_prompts(path: str, task: Task) -> Iterator[Story]:
    """The stories to complete, lazily. One that marks no gap of its own gets that of `task`."""
    for story in _at_least_one(path, task):
        yield story if story.missing else with_task_gap(story, task)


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


def _at_least_one(path: str, task: Task | None) -> Iterator[Story]:
    stories = parse_stories(path, task)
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
