"""COINS: the annotator, its silver rules, joint training, and completion by the recursion."""

import functools
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxtyping import PyTree

from coins_jax import rules
from coins_jax.completion import run_recursion
from coins_jax.core import stages
from coins_jax.core.errors import UserError
from coins_jax.core.files import write_lines
from coins_jax.core.stages import Stage
from coins_jax.data import silver
from coins_jax.data.records import RELATIONS, Story
from coins_jax.data.silver import RuleSets
from coins_jax.data.splits import Corpus
from coins_jax.gpt2 import GPT2
from coins_jax.layouts import PAD
from coins_jax.methods.base import (
    SENTENCE_TOKENS,
    STORY_TOKENS,
    Completion,
    Evidence,
    Method,
    Start,
    Step,
    to_completion,
)
from coins_jax.packing import Example
from coins_jax.sequences import StepRules

ANNOTATOR, SILVER, SILVER_FILE = "annotator", "silver", "rules.jsonl"


class Coins(Method):
    stage = "joint"
    uses_rules = True

    @functools.cached_property
    def models(self) -> tuple[GPT2, GPT2]:
        """The rule model and the sentence model, ready to decode."""
        return self.run.decoder(self.stage, "rule"), self.run.decoder(self.stage, self.writer)

    def training_stages(self, corpus: Corpus, start: Start) -> list[Stage]:
        settings = self.run.settings
        rule_set = settings.limits.rules / 2
        gaps = sum(len(story.missing) for story in corpus.train)
        per_gap = 2 * (STORY_TOKENS + SENTENCE_TOKENS) + 4 * rule_set
        train = functools.partial(self._train_jointly, corpus, start)
        joint = Stage(self.stage, train, 3 * settings.training.epochs * gaps * per_gap)
        if settings.data.rules:
            ready = self._read_ready_rules(corpus)
            return [Stage(SILVER, functools.partial(self._store, corpus.stories, ready)), joint]

        if start.earlier and stages.is_finished(start.earlier.workdir, ANNOTATOR):
            annotator = Stage(ANNOTATOR, functools.partial(_adopt, start.earlier.workdir))
        elif corpus.annotator_train:
            tokens = len(corpus.annotator_train) * (STORY_TOKENS + 2 * rule_set)
            train = functools.partial(self._train_annotator, corpus, start)
            annotator = Stage(ANNOTATOR, train, 3 * settings.annotator.epochs * tokens)
        else:
            raise UserError(
                "data.glucose is not set; name GLUCOSE's files with --config.data.glucose=PATH, "
                "or give data.rules or init_from"
            )
        sets = sum(len(story.missing) + (settings.task == "nsc") for story in corpus.stories)
        annotate = functools.partial(self._write_silver, corpus.stories)
        tokens = sets * self._rule_set_tokens(settings.annotator_beam)
        return [annotator, Stage(SILVER, annotate, tokens), joint]

    def _train_annotator(self, corpus: Corpus, start: Start, folder: Path) -> dict[str, Any]:
        settings = self.run.settings
        train, dev = (
            [self.run.sequencer.annotator_examples(annotation) for annotation in split]
            for split in (corpus.annotator_train, corpus.annotator_dev)
        )
        return self.run.train(
            *(folder, train, dev, lambda _: start.pretrained()),
            *(settings.annotator, settings.upstream_seed),
        )

    def _read_ready_rules(self, corpus: Corpus) -> dict[str, RuleSets]:
        path = self.run.settings.data.rules
        ready = silver.read_silver(path, self.run.settings.rules)
        for story in corpus.train + corpus.dev:
            for slot, relation in self._lacking(story, ready):
                raise UserError(
                    f"{story.where}: {path} has no {RELATIONS[relation]} rules for sentence "
                    f"{slot + 1} of this story; add them, or give data.glucose instead"
                )
        return ready

    def _lacking(self, story: Story, known: Mapping[str, RuleSets]) -> list[rules.Request]:
        sets = known.get(story.key, {})
        return [
            request for request in rules.needed(self.run.sequencer, story) if request not in sets
        ]

    def _annotate(self, stories: Sequence[Story], folder: Path) -> dict[str, RuleSets]:
        annotator = self.run.decoder(ANNOTATOR, ANNOTATOR)
        written = rules.annotate(self.run, annotator, stories, folder / "silver.journal")
        known: dict[str, RuleSets] = {}
        for story, sets in zip(stories, written, strict=True):
            known[story.key] = {**known.get(story.key, {}), **sets}
        return known

    def _write_silver(self, stories: Sequence[Story], folder: Path) -> dict[str, Any]:
        return self._store(stories, self._annotate(stories, folder), folder)

    def _store(
        self, stories: Sequence[Story], known: Mapping[str, RuleSets], folder: Path
    ) -> dict[str, Any]:
        form, stories = self.run.settings.rules, [story for story in stories if story.key in known]
        write_lines(
            folder / SILVER_FILE, (silver.to_record(s, form, known[s.key]) for s in stories)
        )
        return {"stories": len(stories), "rule_sets": sum(len(known[s.key]) for s in stories)}

    def _silver(self) -> dict[str, RuleSets]:
        path = self.run.workdir / SILVER / SILVER_FILE
        return silver.read_silver(str(path), self.run.settings.rules)

    def _train_jointly(self, corpus: Corpus, start: Start, folder: Path) -> dict[str, Any]:
        run, settings, known = self.run, self.run.settings, self._silver()

        def initial(name: str) -> PyTree:
            if start.earlier:
                return start.earlier.params(self.stage, name)
            if (
                name == "rule"
                and settings.warm_start
                and stages.is_finished(run.workdir, ANNOTATOR)
            ):
                return run.params(ANNOTATOR, ANNOTATOR)
            return start.pretrained()

        train, dev = (
            [
                run.sequencer.joint_examples(
                    story, rules.by_step(run.sequencer, story, known[story.key])
                )
                for story in split
            ]
            for split in (corpus.train, corpus.dev)
        )
        return run.train(folder, train, dev, initial, settings.training, settings.seed)

    def complete(
        self, stories: Sequence[Story], rows: int, forced: Sequence[Sequence[StepRules]] = ()
    ) -> list[Completion]:
        vocabulary = self.run.vocabulary
        written = run_recursion(*self.models, self.run.sequencer, stories, rows=rows, forced=forced)

        def step(row: int, index: int) -> Step:
            effect, cause = map(vocabulary.decode_rules, written.rules[row, index])
            tokens = written.sentences[row, index]
            sentence, truncated = vocabulary.decode(tokens), bool(tokens[-1] != PAD)
            return Step(effect=effect, cause=cause, sentence=sentence, truncated=truncated)

        return [
            to_completion(story, [step(row, index) for index in range(len(story.missing))])
            for row, story in enumerate(stories)
        ]

    def evidence(
        self, stories: Sequence[Story], completions: Sequence[Completion], folder: Path
    ) -> Evidence:
        run, known = self.run, self._silver()

        def gold(given: Sequence[Sequence[StepRules]]) -> list[Sequence[Example]]:
            pairs = zip(stories, given, strict=True)
            return [run.sequencer.joint_examples(*pair)[self.writer] for pair in pairs]

        perplexities = {"ppl": gold(self._rules_from_gold_prefixes(stories, completions, folder))}
        if lacking := [story for story in stories if self._lacking(story, known)]:
            if not stages.is_finished(run.workdir, ANNOTATOR):
                return Evidence(perplexities)
            known |= self._annotate(lacking, folder)
        forced = [rules.by_step(run.sequencer, story, known[story.key]) for story in stories]

        def complete_with_silver(batch: Sequence[int], rows: int) -> list[Completion]:
            return self.complete([stories[at] for at in batch], rows, [forced[at] for at in batch])

        oracle = run.decode(
            *(complete_with_silver, range(len(stories)), lambda at: self.size(stories[at])),
            journal=folder / "oracle.journal",
        )
        return Evidence(perplexities | {"ppl_oracle": gold(forced)}, oracle)

    def _rules_from_gold_prefixes(
        self, stories: Sequence[Story], completions: Sequence[Completion], folder: Path
    ) -> list[list[StepRules]]:
        """What the rule model writes at each step if the steps before wrote the gold sentences."""
        sequencer = self.run.sequencer
        # A first step has no step before it, so its rules are those of the completion.
        later = [list(sequencer.steps(story))[1:] for story in stories]
        prompts = [
            sequencer.rule_prompt(view, *request)
            for views in later
            for view in views
            for request in rules.requests(view)
        ]
        beam, journal = self.run.settings.limits.beam, folder / "ppl.journal"
        written = iter(rules.write_rules(self.run, self.models[0], prompts, beam, journal))
        return [
            [
                (completion["steps"][0]["effect"], completion["steps"][0]["cause"]),
                *([next(written) if slot >= 0 else None for slot in v.subjects] for v in views),
            ]
            for completion, views in zip(completions, later, strict=True)
        ]

    def _rule_set_tokens(self, beam: int) -> float:
        return STORY_TOKENS + SENTENCE_TOKENS + 0.8 * self.run.settings.limits.rules * beam

    def decoding_tokens(self) -> float:
        limits, relations = self.run.settings.limits, 2 if self.run.settings.task == "nsc" else 1
        sentence = STORY_TOKENS + relations * limits.rules / 2 + 20 * limits.beam
        return relations * self._rule_set_tokens(limits.beam) + sentence


def _adopt(earlier: Path, folder: Path) -> dict[str, Any]:
    """Copies an earlier run's annotator, so that this workdir stands alone."""
    shutil.copytree(earlier / ANNOTATOR / "best", folder / "best", dirs_exist_ok=True)
    return {"from": "init_from"}
