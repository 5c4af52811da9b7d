"""What the commands that need a model do. Importing this imports JAX."""

import argparse
import contextlib
import dataclasses
import json
import logging
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO, TextIO

import numpy as np
from etils.epath import Path
from tqdm import tqdm

from coins_jax import methods
from coins_jax.api import Model
from coins_jax.cli.display import describe
from coins_jax.core import configs
from coins_jax.core.errors import UserError
from coins_jax.core.io import files, tables
from coins_jax.core.progress import progress
from coins_jax.core.workflow import outputs, stages
from coins_jax.core.workflow.stages import TEST
from coins_jax.data import splits
from coins_jax.data.records import Steering, Story
from coins_jax.data.steering import steer
from coins_jax.data.stories import from_item, read_any, read_prompts, read_stories, with_task_gap
from coins_jax.data.story_files import files_read
from coins_jax.evaluation.sections import how_to_judge, with_judge
from coins_jax.methods.alternatives import Search
from coins_jax.methods.base import Completion
from coins_jax.pipeline import evaluation

logger = logging.getLogger(__name__)


def open_model(model: Path, dtype: str | None, batch_size: int) -> Model:
    return Model(methods.load(model, dtype=dtype, batch_size=batch_size))


@contextlib.contextmanager
def _spooled(stories: Iterable[Story]) -> Iterator[tuple[Iterator[Story], int]]:
    """The stories and their number, once all have been read. They wait on disk, not in memory."""

    def restored(line: str) -> Story:
        name, sentences, missing, where, steering, starts = json.loads(line)
        given = [Steering(*each) for each in steering]
        return Story(name, tuple(sentences), tuple(missing), where, given, [*map(tuple, starts)])

    with tempfile.TemporaryFile("w+", encoding="utf-8") as spool:
        count = sum(bool(spool.write(files.to_line(dataclasses.astuple(s)))) for s in stories)
        spool.seek(0)
        yield map(restored, spool), count


def _write(
    records: Iterable[Any], file: TextIO, bar: tqdm, spell: Callable[[Any], str] = files.to_line
) -> None:
    for record in records:
        with bar.external_write_mode() if file.isatty() else contextlib.nullcontext():
            print(spell(record), end="", file=file, flush=True)


def _saving_memory(completions: Iterable[Completion], file: BinaryIO) -> Iterator[Completion]:
    """Moves each story's arrays into a .npz file as they come."""
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as arrays:
        for number, completion in enumerate(completions, start=1):
            found = {"states": completion.pop("memory"), "mask": completion.pop("memory_mask")}
            for name, array in found.items():
                with arrays.open(f"{name}_{number}.npy", "w") as member:
                    np.save(member, array)
            yield completion


def complete(args: argparse.Namespace) -> None:
    values = {field.name: getattr(args, field.name) for field in dataclasses.fields(Search)}
    search, model = (
        configs.build(Search, values),
        open_model(args.model, args.dtype, args.batch_size),
    )
    effect, cause = (
        {position: [rule for at, rule in flags if at == position] for position, _ in flags}
        for flags in (args.effect, args.cause)
    )
    if len(start := dict(args.start)) < len(args.start):
        raise UserError("--start names a position twice; give its first words once")
    if args.memory and args.output and outputs.is_same(args.memory, args.output):
        raise UserError("--memory and --output name one file; give each its own")
    task, sources = model.settings.task, files_read(args.input) if args.input else []
    given = (
        read_prompts(args.input, task)
        if args.input
        else (from_item(line, text, task) for line, text in tables.from_program(args.story))
    )
    truncated = 0

    def counted(completion: Completion) -> Completion:
        nonlocal truncated
        truncated += sum(step["truncated"] for step in completion["steps"])
        return completion

    with (
        _spooled(model.prompt(steer(story, effect, cause, start)) for story in given) as (
            stories,
            count,
        ),
        outputs.destination(args.output, *sources) as file,
        outputs.destination(args.memory, *sources) as arrays,
        progress("complete", count, "story") as bar,
    ):
        found = model.completions(stories, search, bool(args.memory), bar)
        found = _saving_memory(found, arrays.buffer) if args.memory else found
        is_read = not args.output and file.isatty()
        _write(map(counted, found), file, bar, describe if is_read else files.to_line)
    if truncated:
        logger.warning(
            "%d sentence(s) reached the length limit and are marked truncated", truncated
        )


def rules(args: argparse.Namespace) -> None:
    model, sets = open_model(args.model, args.dtype, args.batch_size), 0
    sentences = None if args.for_training else args.sentences

    def checked(story: Story) -> Story:
        nonlocal sets
        sets += len(model.requests(story, sentences))
        return story

    with (
        _spooled(map(checked, read_any(args.input))) as (stories, _),
        outputs.destination(args.output, *files_read(args.input)) as file,
        progress("rules", sets, "set") as bar,
    ):
        requests = ((story, model.requests(story, sentences)) for story in stories)
        _write(model.rule_records(requests, bar), file, bar)


def evaluate(model: Path, source: str | None, dtype: str | None, batch_size: int) -> dict[str, Any]:
    method = open_model(model, dtype, batch_size).method
    own = [] if source and not (model / TEST).exists() else read_stories(stages.test_set(model))
    named = (
        [with_task_gap(s, method.settings.task) for s in read_stories(source)] if source else own
    )
    stories, restored = splits.restore_case(named, own)
    for story in stories:
        method.check(story)
    trained = splits.History.read(model / stages.HISTORY).trained
    if seen := sum(story.fingerprint in trained for story in stories):
        logger.warning("The models trained on %d of these %d stories.", seen, len(stories))
    with tempfile.TemporaryDirectory() as scratch:
        completions = evaluation.generate(method, stories, Path(scratch))
        sections = evaluation.story_sections(method, stories, completions, Path(scratch))
    results = evaluation.results(with_judge(sections, stories, completions), completions)
    if not results["judged"]:
        logger.info(how_to_judge())
    return results | {"data": {"case_restored": restored, "seen_in_training": seen}}
