"""The judge as Python sees it."""

import functools
import os
from typing import Any

from coins_jax.core.errors import UserError
from coins_jax.core.io import tables
from coins_jax.data import stories
from coins_jax.data.records import Story
from coins_jax.evaluation import completions, judging
from coins_jax.evaluation.completions import Completed
from coins_jax.evaluation.judge_models import Models

# Kept, since a program judges again and again.
_models = functools.cache(Models)


def _is_path(given: Any) -> bool:
    is_name = (
        isinstance(given, str) and "[[" not in given and (" " not in given or os.path.exists(given))
    )
    return is_name or isinstance(given, os.PathLike)


def _completed(given: Any) -> list[Completed]:
    if _is_path(given):
        return completions.read_completed(os.fspath(given))
    if found := [completions.from_item(*each) for each in tables.from_program(given)]:
        return found
    raise UserError("no stories were given; pass what `complete` returns")


def _whole(given: Any) -> list[Story]:
    if _is_path(given):
        return stories.read_stories(os.fspath(given))
    return [
        stories.require_whole(stories.from_item(*each, None)) for each in tables.from_program(given)
    ]


def judge(given: Any, references: Any) -> dict[str, Any]:
    judged = judging.judge_each(_completed(given), _models(), _whole(references))
    return judging.summary(judged) | {"verdicts": [each.to_json() for each in judged]}


def compare(first: Any, second: Any, references: Any, examples: int) -> dict[str, Any]:
    return judging.compare(
        _completed(first), _completed(second), _models(), _whole(references), examples
    )
