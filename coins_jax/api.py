"""A trained story model as Python sees it. The commands use it too."""

import dataclasses
import functools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, overload

from tqdm import tqdm

from coins_jax.core import configs
from coins_jax.core.errors import UserError
from coins_jax.core.io import tables
from coins_jax.core.process import as_guest
from coins_jax.core.progress import Bar
from coins_jax.core.training.batching import map_in_batches, windows
from coins_jax.core.workflow.stages import read_record, require_finished
from coins_jax.data import silver, stories
from coins_jax.data.records import Story
from coins_jax.data.steering import RulesByPosition, steer
from coins_jax.decoding.rules import Request, RuleWriter, length, needed
from coins_jax.layouts import shows_rules
from coins_jax.methods import alternatives, annotation
from coins_jax.methods.alternatives import Search
from coins_jax.methods.base import Completion, Method
from coins_jax.methods.coins import Coins

# A text with [MASK], or what a line of a JSON file may hold.
Item = str | Mapping[str, Any]
# Batches that are sorted by length together, and then given out.
WINDOW = 32


class Model:
    """What `coins_jax.load` returns. docs/api.md has examples."""

    def __init__(self, method: Method):
        self.method, self.settings, self.workdir = method, method.settings, method.store.workdir
        require_finished(self.workdir, method.stage)
        self._annotator_record = read_record(self.workdir, annotation.ANNOTATOR)

    @overload
    def complete(self, story: Item, **options: Any) -> Completion: ...  # type: ignore[overload-overlap]
    @overload
    def complete(self, story: Iterable[Item], **options: Any) -> list[Completion]: ...
    @as_guest()  # type: ignore[misc]
    def complete(
        self,
        story: Item | Iterable[Item],
        *,
        effect: RulesByPosition | None = None,
        cause: RulesByPosition | None = None,
        start: Mapping[int, str] | None = None,
        n_best: int = 1,
        temperature: float = 0,
        top_p: float = 1,
        seed: int = 0,
        memory: bool = False,
    ) -> Completion | list[Completion]:
        """Writes the missing sentences of one story, or of each of many.

        `effect` and `cause` give rules by the position of the sentence that they lead to, and
        `start` gives that sentence's first words.
        """
        values = {"n_best": n_best, "temperature": temperature, "top_p": top_p, "seed": seed}
        search, task = configs.build(Search, values), self.settings.task
        given = (stories.from_item(line, item, task) for line, item in tables.from_program(story))
        prompts = [self.prompt(steer(each, effect, cause, start)) for each in given]
        found = list(self.completions(prompts, search, memory, Bar(disable=True)))
        return found[0] if tables.is_one(story) else found

    @overload
    def rules(self, story: Item, sentences: Collection[int] = ()) -> dict[str, Any]: ...  # type: ignore[overload-overlap]
    @overload
    def rules(
        self, story: Iterable[Item], sentences: Collection[int] = ()
    ) -> list[dict[str, Any]]: ...
    @as_guest()
    def rules(
        self, story: Item | Iterable[Item], sentences: int | Collection[int] = ()
    ) -> dict[str, Any] | list[dict[str, Any]]:
        """The Effect and Cause rules of `sentences`, counted from 1, or of all that are given."""
        given = [stories.from_item(line, item, None) for line, item in tables.from_program(story)]
        numbers = [number for _, number in tables.from_program(sentences)]
        requests = [(each, self.requests(each, numbers)) for each in given]
        found = list(self.rule_records(requests, Bar(disable=True)))
        return found[0] if tables.is_one(story) else found

    def _coins(self, wanted: str) -> Coins:
        if not isinstance(self.method, Coins):
            method = self.settings.method
            raise UserError(f"method={method} does not offer {wanted}; use a model of method=coins")
        return self.method

    def prompt(self, story: Story) -> Story:
        """The story without its gold sentences, if the model can complete it as asked."""
        if story.steering or story.starts:
            self._coins("steering")
        if story.steering and not shows_rules(self.settings.sentence_input):
            raise UserError(f"{story.where}: this model reads no rules; leave them out")
        self.method.check(hidden := story.without_gold())
        return hidden

    def completions(
        self, prompts: Iterable[Story], search: Search, memory: bool, bar: tqdm
    ) -> Iterator[Completion]:
        """In the order of `prompts`, holding only a window of them."""
        work, size = self.method.complete, self.method.batch_size()
        if search != Search():
            if memory:
                raise UserError("memory is that of the plain search; drop n_best and temperature")
            work = functools.partial(alternatives.complete, self._coins("alternatives"), search)
        elif memory:
            work = functools.partial(self._coins("memory").complete, memory=True)
        for window in windows(prompts, size if memory else WINDOW * size):
            rows = self.method.batch_size(window)
            yield from map_in_batches(work, window, size=self.method.size, batch_size=rows, bar=bar)

    def requests(self, story: Story, sentences: Collection[int] | None) -> list[Request]:
        """The rule sets about `sentences`, about all if there are none, or for None training's."""
        self._coins("rules")
        if sentences is None:
            story = stories.with_gaps(stories.require_whole(story), self.settings)
        self.method.check(dataclasses.replace(story, missing=story.unknown))
        if sentences is None:
            return needed(self.method.sequencer, story)
        known = [number for number, text in enumerate(story.sentences, start=1) if text]
        for number in (n for n in sentences if type(n) is not int or n not in known):
            raise UserError(f"{story.where}: has no sentence {number!r:.20}; give some of {known}")
        return [Request(n - 1, r) for n in sorted({*sentences} or known) for r in range(2)]

    @functools.cached_property
    def _annotator(self) -> RuleWriter:
        """Few calls need it, so it is not loaded with the other models."""
        if read_record(self.workdir, annotation.ANNOTATOR) != self._annotator_record:
            raise UserError(f"{self.workdir} has changed since it was loaded; load it again")
        return self.method.annotator.writer(beside=self._coins("rules").models[0])

    def rule_records(
        self, requests: Iterable[tuple[Story, Sequence[Request]]], bar: tqdm
    ) -> Iterator[dict[str, Any]]:
        """The annotator writes for whole stories, and the rule model for those with gaps."""
        has_annotator = "summary" in self._annotator_record
        for window in windows(requests, WINDOW * self.method.batch_size() // 8):
            is_silver = [has_annotator and not story.unknown for story, _ in window]
            sets = {
                kind: self._write(
                    kind, [w for w, k in zip(window, is_silver, strict=True) if k == kind], bar
                )
                for kind in set(is_silver)
            }
            for (story, wanted), kind in zip(window, is_silver, strict=True):
                found: silver.RuleSets = {request: next(sets[kind]) for request in wanted}
                yield silver.to_record(story, self.settings.form, found)

    def _write(
        self, is_silver: bool, requests: Sequence[tuple[Story, Sequence[Request]]], bar: tqdm
    ) -> Iterator[list[str]]:
        sequencer = self.method.sequencer
        questions = [
            sequencer.silver_question(story, *request)
            if is_silver
            else sequencer.question(story, story.unknown, *request)
            for story, wanted in requests
            for request in wanted
        ]
        writer = self._annotator if is_silver else self._coins("rules").rule_writer
        rows = writer.batch_size(questions)
        return iter(
            map_in_batches(writer.write_batch, questions, size=length, batch_size=rows, bar=bar)
        )
