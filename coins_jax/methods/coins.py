"""COINS: joint training on silver rules, completion by the recursion, and the oracle."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from etils.epath import Path
from jaxtyping import PyTree

from coins_jax import annotation, costs, rules
from coins_jax.annotation import ANNOTATOR
from coins_jax.completion import run_recursion
from coins_jax.core.stages import Stage
from coins_jax.core.trainer import Trainer
from coins_jax.data.records import Story
from coins_jax.data.silver import RuleSets
from coins_jax.data.splits import Corpus
from coins_jax.gpt2 import GPT2
from coins_jax.layouts import PAD
from coins_jax.methods.base import Completion, Evidence, Method, Step, to_completion
from coins_jax.packing import Example
from coins_jax.run import Start
from coins_jax.sequences import StepRules
from coins_jax.training import Item


class Coins(Method):
    stage = "joint"
    model_names = "rule", Method.writer
    uses_rules = True

    @functools.cached_property
    def models(self) -> tuple[GPT2, GPT2]:
        """The rule model and the sentence model, ready to decode."""
        return self.run.decoder(self.stage, "rule"), self.run.decoder(self.stage, self.writer)

    def training_stages(self, corpus: Corpus, start: Start) -> list[Stage]:
        train = functools.partial(self._train_jointly, corpus, start)
        tokens = costs.joint(self.run.settings, corpus.train)
        joint = Stage(self.stage, train, tokens, rehearsal=lambda: self._rehearse(corpus))
        return [*annotation.silver_stages(self.run, corpus, start), joint]

    def _trainer(self, corpus: Corpus, silver: Callable[[Story], RuleSets]) -> Trainer:
        run, settings = self.run, self.run.settings

        def item(story: Story) -> Item:
            steps = rules.by_step(run.sequencer, story, silver(story))
            return run.sequencer.joint_examples(story, steps)

        train, dev = list(map(item, corpus.train)), list(map(item, corpus.dev))
        return run.trainer(train, dev, settings.training, settings.seed)

    def _rehearse(self, corpus: Corpus) -> Trainer:
        """With every rule set as long as it may be."""
        longest = [" ".join("a" * self.run.settings.limits.rules)]
        return self._trainer(
            corpus, lambda story: dict.fromkeys(rules.needed(self.run.sequencer, story), longest)
        )

    def _train_jointly(self, corpus: Corpus, start: Start, folder: Path) -> dict[str, Any]:
        run, settings, silver = self.run, self.run.settings, annotation.stored_rules(self.run)

        def initial(name: str) -> PyTree:
            if start.earlier:
                return start.earlier.params(self.stage, name)
            if name == "rule" and settings.warm_start and annotation.has_annotator(run):
                return run.params(ANNOTATOR, ANNOTATOR)
            return start.pretrained()

        sets = (texts for story in silver.values() for texts in story.values())
        run.vocabulary.remember(text for texts in sets for text in texts)
        trainer = self._trainer(corpus, lambda story: silver[story.key])
        return trainer.train(lambda: {name: initial(name) for name in self.model_names}, folder)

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
        run, silver = self.run, annotation.stored_rules(self.run)

        def gold(given: Sequence[Sequence[StepRules]]) -> list[Sequence[Example]]:
            pairs = zip(stories, given, strict=True)
            return [run.sequencer.joint_examples(*pair)[self.writer] for pair in pairs]

        perplexities = {"ppl": gold(self._rules_from_gold_prefixes(stories, completions, folder))}
        if lacking := [story for story in stories if annotation.lacking(run, story, silver)]:
            if not annotation.has_annotator(run):
                return Evidence(perplexities)
            silver |= annotation.annotate(run, lacking, folder)
        forced = [rules.by_step(run.sequencer, story, silver[story.key]) for story in stories]

        def complete_with_silver(batch: Sequence[int], rows: int) -> list[Completion]:
            return self.complete([stories[at] for at in batch], rows, [forced[at] for at in batch])

        oracle = run.decode(
            complete_with_silver,
            range(len(stories)),
            lambda at: self.size(stories[at]),
            folder,
            "oracle",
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
        beam = self.run.settings.limits.beam
        written = iter(rules.write_rules(self.run, self.models[0], prompts, beam, folder, "ppl"))
        return [
            [
                (completion["steps"][0]["effect"], completion["steps"][0]["cause"]),
                *([next(written) if slot >= 0 else None for slot in v.subjects] for v in views),
            ]
            for completion, views in zip(completions, later, strict=True)
        ]
