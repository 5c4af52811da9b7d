"""The annotator: a backbone that learns GLUCOSE's rules for whole stories (COINS, §4)."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Container, Sequence
from typing import Any

from etils.epath import Path

from coins_jax.core.errors import UserError
from coins_jax.core.io.files import hash_texts
from coins_jax.core.nn.parameters import Params
from coins_jax.core.parallel.loads import Load
from coins_jax.core.training.checkpoints import Checkpoint
from coins_jax.core.training.trainer import Trainer
from coins_jax.core.workflow import stages
from coins_jax.core.workflow.stages import Stage
from coins_jax.data.records import Annotation, Story
from coins_jax.data.silver import RuleSets
from coins_jax.data.splits import Corpus, content_hash
from coins_jax.decoding import rules
from coins_jax.decoding.rules import RuleWriter
from coins_jax.decoding.workloads import Batches
from coins_jax.inputs.sequences import Question, Sequencer
from coins_jax.methods import costs
from coins_jax.methods.backbones import Backbones
from coins_jax.models.backbone import Backbone
from coins_jax.settings import LAST_STAGE, Settings

logger = logging.getLogger(__name__)

ANNOTATOR, SILVER = "annotator", "silver"
# The settings that silver rules do not depend on.
IGNORED = (*LAST_STAGE, "method", "knowledge")


@dataclasses.dataclass(frozen=True)
class Annotator:
    settings: Settings
    sequencer: Sequencer
    backbones: Backbones

    @property
    def is_trained(self) -> bool:
        return stages.is_finished(self.backbones.store.workdir, ANNOTATOR)

    def trained(self) -> Params:
        return self.backbones.trained(ANNOTATOR, ANNOTATOR)

    def stage(
        self,
        corpus: Corpus,
        pretrained: Callable[[], Params],
        ready: Callable[[], Params] | None,
        other_remedy: str = "",
    ) -> Stage:
        """Trains from `pretrained`, or copies a `ready` annotator so that the run stands alone."""

        def copy(params: Callable[[], Params], folder: Path) -> dict[str, Any]:
            Checkpoint(folder).save({ANNOTATOR: params()})
            return {"from": "init_from"}

        def train(folder: Path) -> dict[str, Any]:
            sets = [s for each in corpus.annotations for s in enumerate((each.effect, each.cause))]
            cut = count_cut(self.sequencer, sets)
            return self._trainer(corpus).train(lambda: {ANNOTATOR: pretrained()}, folder) | cut

        if ready:
            verify = functools.partial(self.backbones.store.checkpoint, ANNOTATOR)
            return Stage(ANNOTATOR, functools.partial(copy, ready), ignores=IGNORED, verify=verify)
        if not corpus.annotator_train:
            raise UserError(
                "data.glucose is not set; name GLUCOSE's files with --config.data.glucose=PATH"
                + other_remedy
            )
        return Stage(
            ANNOTATOR,
            train,
            costs.annotator(self.settings, corpus.annotator_train),
            dry_trainer=lambda: self._trainer(corpus),
            # It sees no training story, so one serves both tasks and every size of data.
            ignores=(*IGNORED, "silver_beam", "limits.beam", "limits.rule_beam", "task", "data"),
            reads=(
                *map(content_hash, (corpus.annotator_train, corpus.annotator_dev)),
                # A random model's is learnt from the stories.
                hash_texts([self.sequencer.vocabulary.tokenizer.to_str()]),
            ),
        )

    def _trainer(self, corpus: Corpus) -> Trainer:
        train, dev = (
            self.sequencer.annotator_items(split, by_story=self.settings.annotates_by_story)
            for split in (corpus.annotator_train, corpus.annotator_dev)
        )
        settings = self.settings
        return self.backbones.trainer(train, dev, settings.annotator, settings.upstream_seed)

    @property
    def _batches(self) -> Batches:
        return Batches(self.backbones.config, self.settings.decode_batch_size)

    def writer(self, beside: Backbone | None = None) -> RuleWriter:
        model = self.backbones.decoder(ANNOTATOR, ANNOTATOR, beside)
        return RuleWriter(self.sequencer, model, self.settings.annotator_beam, self._batches)

    def _questions(self, stories: Sequence[Story], ready: Container[tuple] = ()) -> list[Question]:
        return [
            self.sequencer.silver_question(story, *request)
            for story in stories
            for request in rules.needed(self.sequencer, story)
            if (story.sentences, *request) not in ready
        ]

    def load(self, stories: Sequence[Story]) -> Load:
        """Of `annotate`."""
        settings, devices = self.settings, self.backbones.store.hardware.mesh.size
        searches = functools.partial(rules.searches, settings.annotator_beam, settings.limits)
        return self._batches.load(
            [*map(rules.length, self._questions(stories))], searches, devices, 2
        )

    def annotate(
        self,
        stories: Sequence[Story],
        folder: Path,
        beside: Backbone | None = None,
        given: Sequence[Annotation] = (),
    ) -> dict[str, RuleSets]:
        """Silver rules by story key: `given` ones that serve, or else what the annotator writes."""
        keys = {story.key for story in stories}
        ready = self.sequencer.ready_rules([each for each in given if each.story.key in keys])
        written = iter(self.writer(beside).write(self._questions(stories, ready), folder, SILVER))
        known: dict[str, RuleSets] = {}
        for story in stories:
            for request in rules.needed(self.sequencer, story):
                texts = ready.get((story.sentences, *request)) or next(written)
                known.setdefault(story.key, {})[request] = texts
        return known


def count_cut(sequencer: Sequencer, sets: Sequence[tuple[int, Sequence[str]]]) -> dict[str, int]:
    limit = sequencer.limits.rules
    if cut := sum(len(sequencer.whole_set(texts, relation)) > limit for relation, texts in sets):
        logger.info("%d rule set(s) are longer than limits.rules=%d and are cut", cut, limit)
    return {"rule_sets_cut": cut}
