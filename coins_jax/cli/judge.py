"""`judge` and `compare`: files in, figures out."""

import argparse
from typing import Any

from coins_jax.core import process
from coins_jax.core.errors import UserError
from coins_jax.core.io import files
from coins_jax.core.workflow import outputs
from coins_jax.core.workflow.stages import TEST
from coins_jax.data.records import Story
from coins_jax.data.stories import read_stories
from coins_jax.data.story_files import files_read
from coins_jax.evaluation import judging
from coins_jax.evaluation.completions import read_completed, source_files
from coins_jax.evaluation.judge_models import Models


def _whole(references: str | None, *inputs: str) -> list[Story]:
    """A workdir has its own."""
    if [references, *inputs].count("-") > 1:
        raise UserError("standard input can be read only once; name a file for the others")
    if references:
        return read_stories(references)
    own = [path for each in inputs if (path := files.named(each) / TEST).is_file()]
    return read_stories(str(own[0])) if own else []


def run(args: argparse.Namespace) -> dict[str, Any]:
    process.take_over()
    if args.command == "compare":
        if len(args.input) != 2 or args.examples < 0:
            raise UserError("give --input two systems' stories, and --examples a number from 0")
        whole, (first, second) = (
            _whole(args.references, *args.input),
            map(read_completed, args.input),
        )
        return judging.compare(first, second, Models(), whole, args.examples)
    whole, stories = _whole(args.references, args.input), read_completed(args.input)
    read = [*source_files(args.input), *(files_read(args.references) if args.references else ())]
    with outputs.destination(args.verdicts, *read) as file:
        judged = judging.judge_each(stories, Models(), whole)
        file.writelines(files.to_line(each.to_json()) for each in judged if args.verdicts)
    return judging.summary(judged)
