"""COINS: joint training on silver rules, completion by the recursion, and the oracle."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, get_args

import numpy as np
from etils.epath import Path
from jaxtyping import Int, PyTree

from coins_jax.core.errors import UserError
from coins_jax.core.reporting.statistics import Section
from coins_jax.core.training.trainer import Trainer
from coins_jax.core.workflow.stages import Stage
from coins_jax.data.records import RELATIONS, Story
from coins_jax.data.silver import RuleSets
from coins_jax.data.splits import Corpus
from coins_jax.decoding import rules
from coins_jax.decoding.choice import Chooser
from coins_jax.decoding.completion import run_recursion, searches
from coins_jax.decoding.rules import RuleWriter
from coins_jax.decoding.workloads import Workload
from coins_jax.evaluation import rule_quality
from coins_jax.evaluation.likelihood import likelihoods
from coins_jax.inputs.sequences import Item, StepRules
from coins_jax.inputs.wording import Wording
from coins_jax.layouts import PAD, Ablation, SentenceInput, Tokens, shows_rules
from coins_jax.methods import annotation, costs
from coins_jax.methods.annotation import ANNOTATOR
from coins_jax.methods.base import (
    Completion,
    Likelihoods,
    Method,
    Outputs,
    Start,
    Step,
    to_completion,
)
from coins_jax.methods.silver_rules import SilverRules
from coins_jax.models.backbone import Backbone
from coins_jax.recursion import Stepper
from coins_jax.settings import AFTER_TRAINING

# For each story, the rules of its first steps or of all.
GivenRules = Sequence[Sequence[StepRules]]


class Coins(Method):
    stage = "joint"
    model_names = "rule", Method.writer
    uses_rules = annotates = True
    stepper: ClassVar[type[Stepper]] = Stepper

    @functools.cached_property
    def models(self) -> tuple[Backbone, Backbone]:
        """The rule model and the sentence model, ready to decode."""
        rule_model = self.backbones.decoder(self.stage, "rule")
        return rule_model, self.backbones.decoder(self.stage, self.writer, beside=rule_model)

    @property
    def rule_writer(self) -> RuleWriter:
        beam = self.settings.limits.for_rules
        return RuleWriter(self.sequencer, self.models[0], beam, self.batches)

    @property
    def silver(self) -> SilverRules:
        return SilverRules(self.store.workdir, self.settings.form, self.sequencer)

    def load(self) -> None:
        _ = self.models

    def searches(self, size: Sequence[int]) -> list[Workload]:
        return searches(self.make_stepper(), *size)

    def training_stages(self, corpus: Corpus, start: Start) -> list[Stage]:
        train = functools.partial(self._train_jointly, corpus, start)
        tokens = costs.joint(self.settings, corpus.train)
        joint = Stage(
            self.stage,
            train,
            tokens,
            dry_trainer=lambda: self._dry_trainer(corpus),
            ignores=AFTER_TRAINING,
        )
        return [*self._silver_stages(corpus, start), joint]

    def _silver_stages(self, corpus: Corpus, start: Start) -> list[Stage]:
        if path := self.settings.data.rules:
            ready = self.silver.read(corpus, path, may_be_empty=False)
            return [self.silver.stage(corpus, lambda _: ready)]
        remedy = ", or give data.rules or init_from"
        return [
            self.annotator.stage(corpus, start.pretrained, start.annotator, remedy),
            self.silver.stage(
                corpus,
                functools.partial(self.annotator.annotate, corpus.stories, given=corpus.given),
                tokens=costs.silver(self.settings, corpus.stories),
                dry_load=functools.partial(self.annotator.load, corpus.stories),
                ignores=annotation.IGNORED,
            ),
        ]

    def _trainer(self, corpus: Corpus, silver: Callable[[Story], RuleSets]) -> Trainer:
        settings = self.settings

        def item(story: Story) -> Item:
            steps = rules.by_step(self.sequencer, story, silver(story))
            return self.sequencer.joint_examples(story, steps, settings.sentence_input)

        train, dev = list(map(item, corpus.train)), list(map(item, corpus.dev))
        return self.backbones.trainer(train, dev, settings.training, settings.seed, self.loss)

    def _dry_trainer(self, corpus: Corpus) -> Trainer:
        """With people's rule sets in place of the silver ones, or else the longest allowed."""
        sets = [
            [*texts] for each in corpus.annotations for texts in (each.effect, each.cause) if texts
        ]
        drawn = itertools.cycle(sets or [[" ".join("a" * self.settings.limits.rules)]])
        return self._trainer(
            corpus, lambda story: {at: next(drawn) for at in rules.needed(self.sequencer, story)}
        )

    def _train_jointly(self, corpus: Corpus, start: Start, folder: Path) -> dict[str, Any]:
        silver = self.silver.stored()

        def initial(name: str) -> PyTree:
            if start.earlier:
                return start.earlier.trained(name)
            # The default recipe's annotator has learnt to restate, which no rule should.
            is_warm = self.settings.warm_start and self.settings.recipe == "paper"
            if name == "rule" and is_warm and self.annotator.is_trained:
                return self.annotator.trained()
            return start.pretrained()

        trainer = self._trainer(corpus, lambda story: silver[story.key])
        return trainer.train(lambda: {name: initial(name) for name in self.model_names}, folder)

    def make_stepper(self, shown: SentenceInput | None = None, least: int = 0) -> Stepper:
        """Any choice is among at `least` so many candidates."""
        settings, layout = self.settings, self.sequencer.layout
        choice = dataclasses.replace(
            settings.choice, candidates=max(least, settings.choice.candidates)
        )
        chooser = Chooser(layout, settings.limits, choice) if isinstance(layout, Wording) else None
        return self.stepper(
            layout.marks, settings.limits, shown or settings.sentence_input, chooser
        )

    def step(
        self, story: Story, given: StepRules, sets: Int[Any, "2 limit"], sentence: Tokens
    ) -> Step:
        """That of the story's first missing slot. Rules that were given keep their spelling."""

        def rules_about(relation: int, subject: int) -> list[str]:
            if subject < 0:
                return []
            if (texts := given[relation]) is not None:
                return [*texts]
            return self.sequencer.spell(sets[relation], story.sentences[subject], relation)

        effect, cause = map(rules_about, range(2), story.subjects)
        return Step(
            effect=effect,
            cause=cause,
            sentence=self.vocabulary.decode(sentence),
            position=story.missing[0] + 1,
            truncated=bool(sentence[-1] != PAD),
        )

    def complete(
        self,
        stories: Sequence[Story],
        rows: int,
        forced: GivenRules = (),
        shown: SentenceInput | None = None,
        memory: bool = False,
    ) -> list[Completion]:
        forced = forced or [story.steered for story in stories]
        written = run_recursion(
            *self.models,
            self.sequencer,
            stories,
            rows=rows,
            forced=forced,
            stepper=self.make_stepper(shown),
            memory=memory,
        )
        completions = []
        for row, story in enumerate(stories):
            steps, so_far = list[Step](), story
            for at in range(len(story.missing)):
                given = forced[row][at] if at < len(forced[row]) else (None, None)
                steps.append(
                    self.step(so_far, given, written.rules[row, at], written.sentences[row, at])
                )
                so_far = so_far.with_next(steps[-1]["sentence"])
            completions.append(completion := to_completion(story, steps))
            if written.memory:
                states, mask = (np.array(each[row, : len(steps)]) for each in written.memory)
                completion["memory"], completion["memory_mask"] = states, mask
        return completions

    def check(self, story: Story) -> None:
        """Rules and words that a user gave reach the sentence model whole, or are refused."""
        super().check(story)
        sequencer, limit = self.sequencer, self.settings.limits.rules
        missing, room = (
            ", ".join(str(each + 1) for each in story.missing),
            sequencer.limits.sentence // 2,
        )
        for slot, words in story.starts:
            where = f"{story.where}: the first words for position {slot + 1}"
            if slot not in story.missing:
                raise UserError(f"{where} concern no missing sentence; give one of {missing}")
            if (length := len(self.vocabulary.encode(words))) > room:
                raise UserError(f"{where} take {length} tokens of at most {room}; give fewer")
        for slot, relation, texts in story.steering:
            where = f"{story.where}: the {relation} rules for position {slot + 1}"
            if slot not in story.missing:
                raise UserError(f"{where} concern no missing sentence; give one of {missing}")
            at_step = dataclasses.replace(story, missing=story.missing[story.missing.index(slot) :])
            if texts and at_step.subjects[RELATIONS.index(relation)] < 0:
                side = "before" if relation == "effect" else "after"
                raise UserError(f"{where} need a sentence {side} the gap; leave them out")
            if (length := len(sequencer.whole_set(texts, RELATIONS.index(relation)))) > limit:
                raise UserError(f"{where} take {length} tokens of at most {limit}; shorten them")

    def evidence(
        self, stories: Sequence[Story], completions: Sequence[Completion], folder: Path
    ) -> dict[str, Outputs]:
        wanted, params = self.settings.analyses, self.params(self.writer)
        usual = self.settings.sentence_input

        def gold(given: GivenRules, shown: SentenceInput = usual) -> Likelihoods:
            pairs = (
                self.sequencer.sentence_pairs(*each, shown)
                for each in zip(stories, given, strict=True)
            )
            examples = [[[pair] for pair in steps] for steps in pairs]
            return likelihoods(self.backbones.config, self.store.hardware, params, examples)

        def written(name: str, given: GivenRules, shown: SentenceInput = usual) -> list[Completion]:
            def work(batch: Sequence[int], rows: int) -> list[Completion]:
                forced = [given[at] for at in batch]
                return self.complete([stories[at] for at in batch], rows, forced, shown)

            return self.in_batches(work, stories, folder, name)

        used = [[(s["effect"], s["cause"]) for s in each["steps"]] for each in completions]
        unseen: GivenRules = [[((), ())] * len(story.missing) for story in stories]
        is_published = self.settings.recipe == "paper"
        # A rule that foretells another sentence says nothing of the gold one, so none is shown.
        own = (
            self._rules_from_gold_prefixes(stories, completions, folder) if is_published else unseen
        )
        perplexities = {"ppl": gold(own)}
        found = {"test": Outputs(completions, perplexities)}
        if silver := self._silver_rules(stories, folder):
            perplexities["ppl_oracle"] = gold(silver)
            found["oracle"] = Outputs(written("oracle", silver), {})
        for shown in get_args(Ablation) if wanted.ablations else ():
            # As published, a first step's rules do not depend on the sentence model.
            given = [steps[: int(is_published)] for steps in used] if shows_rules(shown) else unseen
            found[shown] = Outputs(written(shown, given, shown), {"ppl": gold(own, shown)})
        if wanted.other_rules:
            control = written("other_rules", _from_other_stories(stories, used))
            found["other_rules"] = Outputs(
                control, {"ppl": gold(_from_other_stories(stories, own if is_published else used))}
            )
        return found

    def analyses(self, corpus: Corpus) -> Callable[[Path], dict[str, Section]]:
        if self.settings.analyses.other_rules:
            _from_other_stories(corpus.test, [[()]] * len(corpus.test))
        if not self.settings.analyses.rule_quality:
            return super().analyses(corpus)
        gold = rule_quality.references(corpus.annotator_dev)

        def score(folder: Path) -> dict[str, Section]:
            writers = {"rule_model": self.rule_writer}
            if self.annotator.is_trained:
                annotator = self.annotator.writer(beside=self.models[0])
                writers[ANNOTATOR] = annotator._replace(beam=self.rule_writer.beam)
            return {n: rule_quality.section(w, gold, folder, n) for n, w in writers.items()}

        return score

    def _silver_rules(self, stories: Sequence[Story], folder: Path) -> GivenRules | None:
        silver = self.silver.stored()
        if lacking := [story for story in stories if self.silver.lacking(story, silver)]:
            if not self.annotator.is_trained:
                return None
            silver |= self.annotator.annotate(lacking, folder, beside=self.models[0])
        return [rules.by_step(self.sequencer, story, silver[story.key]) for story in stories]

    def _rules_from_gold_prefixes(
        self, stories: Sequence[Story], completions: Sequence[Completion], folder: Path
    ) -> list[list[StepRules]]:
        """What the rule model writes at each step if the steps before wrote the gold sentences."""
        sequencer = self.sequencer
        # A first step has no step before it, so its rules are those of the completion.
        later = [story.by_step()[1:] for story in stories]
        questions = [
            sequencer.question(story, story.missing, slot, relation)
            for steps in later
            for story in steps
            for relation, slot in enumerate(story.subjects)
            if slot >= 0
        ]
        written = iter(self.rule_writer.write(questions, folder, "ppl"))
        return [
            [
                (completion["steps"][0]["effect"], completion["steps"][0]["cause"]),
                *([next(written) if slot >= 0 else None for slot in s.subjects] for s in steps),
            ]
            for completion, steps in zip(completions, later, strict=True)
        ]


def _from_other_stories(stories: Sequence[Story], given: GivenRules) -> GivenRules:
    """Each story gets the rules of the next in a ring, whose order goes by content alone."""
    by_key = {story.fingerprint: steps for story, steps in zip(stories, given, strict=True)}
    if len(ring := sorted(by_key)) < 2:
        raise UserError("analyses.other_rules needs two or more different test stories; name more")
    donors = {key: by_key[ring[at - 1]] for at, key in enumerate(ring)}
    return [
        list(itertools.islice(itertools.cycle(donors[s.fingerprint]), len(s.missing)))
        for s in stories
    ]
