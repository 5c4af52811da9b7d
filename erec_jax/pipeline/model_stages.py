"""The stages that run BERT: pre-training, the intermediate stage, fine-tuning and evaluation."""

import collections
import dataclasses
import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import optax
from etils.epath import Path
from jaxtyping import PyTree

from coins_jax.core.io import files
from coins_jax.core.nn import adapters
from coins_jax.core.parallel import hosts
from coins_jax.core.parallel.loads import Load
from coins_jax.core.training import optimizers
from coins_jax.core.training.trainer import LAST_STEP_ONLY, Task, Trainer
from coins_jax.core.workflow.models import ModelStore
from coins_jax.core.workflow.stages import COUNTS, PREDICTIONS
from erec_jax.data.records import Question
from erec_jax.data.splits import Splits
from erec_jax.inputs.sequences import Sequencer, Text
from erec_jax.methods import StageTwoData
from erec_jax.models.bert import LINK_BOOST
from erec_jax.models.heads import Architecture, Chooser, with_scorer
from erec_jax.objectives.choice import choice_task
from erec_jax.objectives.training import MODEL, Labelled, scoring_load
from erec_jax.pipeline import evaluation
from erec_jax.pipeline.corpus_stages import Tagged, read_tagged
from erec_jax.pipeline.origin import Origin, upstream_params, upstream_stage
from erec_jax.pipeline.prediction import Predictor
from erec_jax.pipeline.workdir import Encoding, Setup
from erec_jax.settings import ChoiceTraining, EncoderTraining, Settings

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Prepared:
    """A training stage up to its first step, and what was found in its data."""

    architecture: Architecture
    trainer: Trainer
    report: dict[str, Any]

    def train(self, start: Callable[[], PyTree], folder: Path) -> dict[str, Any]:
        seed = self.trainer.task.seed
        summary = self.trainer.train(
            lambda: {MODEL: self.architecture.start_from(start(), seed)}, folder
        )
        accuracy = round(100 * (1 - summary.pop("dev_error")), 6)
        return self.report | summary | {"dev_accuracy": accuracy}


@dataclasses.dataclass(frozen=True)
class ModelStages:
    settings: Settings
    setup: Setup
    store: ModelStore
    splits: Splits
    origin: Origin
    # Called once the stage that makes the event vectors is done.
    encode: Callable[[], Encoding]

    def pretrain(self, folder: Path) -> dict[str, Any]:
        return self.pretraining(read_tagged(self.store.workdir)).train(self.origin.params, folder)

    def pretraining(self, found: Tagged) -> Prepared:
        (sequencer, config, table), method = self.encode(), self.setup.method
        settings = self.settings
        texts = sequencer.texts([text for pair in found.pairs for text in pair], found.verbs)
        pairs = [(texts[first], texts[second]) for first, second in found.pairs]
        cut = sequencer.count_cut(pairs, settings.pretraining.length)
        report = self._report("stage 2 pairs", sequencer, texts.values(), cut)
        task = method.stage_two(
            StageTwoData(
                settings, config, table, sequencer, pairs, found.labels, self._dev(sequencer)
            )
        )
        return self._prepared(
            Architecture(method.model, config), task, settings.pretraining, report
        )

    def train_on_choices(self, folder: Path) -> dict[str, Any]:
        return self.intermediate().train(self._latest_params, folder)

    def intermediate(self) -> Prepared:
        stage, seed = self.settings.intermediate, self.settings.upstream_seed
        return self._choosing(self.splits.choices, stage, seed, dev_every=LAST_STEP_ONLY)

    def fine_tune(self, folder: Path) -> dict[str, Any]:
        return self.fine_tuning().train(self._latest_params, folder)

    def fine_tuning(self) -> Prepared:
        stage = self.settings.fine_tuning
        if not (self.splits.choices or self.origin.choices):
            stage = dataclasses.replace(stage, average=0)
        return self._choosing(self.splits.train, stage, self.settings.seed)

    def _latest_params(self) -> PyTree:
        params = (
            upstream_params(self.setup, self.store)
            if upstream_stage(self.store.workdir)
            else self.origin.params()
        )
        return with_scorer(params) if self.settings.keep_head else params

    def _choosing(
        self, questions: Sequence[Question], stage: ChoiceTraining, seed: int, **changes: Any
    ) -> Prepared:
        """`changes` are to the trainer's task."""
        (sequencer, config, table), method = self.encode(), self.setup.method
        encoded = sequencer.questions(questions, stage.length)
        report = self._report(
            "training questions", sequencer, encoded.texts.values(), encoded.pairs_cut
        )
        train = Labelled(encoded.alternatives, [question.answer for question in questions])
        task = choice_task(config, table, stage, train, self._dev(sequencer), seed, method.loss)
        chooser = Architecture(Chooser, config)

        def averaged(params: dict[str, PyTree]) -> dict[str, PyTree]:
            start = chooser.start_from(self._latest_params(), seed)
            return optax.incremental_update({MODEL: start}, params, stage.average)

        if stage.average:
            changes |= {"outcome": averaged, "dev_every": LAST_STEP_ONLY}
        if stage.dev_every:
            changes["dev_every"] = stage.dev_every
        return self._prepared(chooser, dataclasses.replace(task, **changes), stage, report)

    def evaluate(self, folder: Path) -> dict[str, Any]:
        questions, predictor = self.splits.test, Predictor.of(self.setup, self.store)
        predictions = list(evaluation.predict(predictor, questions, len(questions)))
        hosts.on_leader(lambda: files.write_lines(self.store.workdir / PREDICTIONS, predictions))
        sections = evaluation.sections(questions, predictions)
        hosts.on_leader(lambda: files.write_lines(folder / COUNTS, [sections]))
        return evaluation.evaluate(questions, predictions, self.setup.method.has_events)

    def evaluation_load(self) -> Load:
        sequencer, config, table = self.encode()
        questions = sequencer.questions(self.splits.test).alternatives
        return scoring_load(Architecture(Chooser, config), table, questions, self.store.hardware)

    def _dev(self, sequencer: Sequencer) -> Labelled:
        questions = self.splits.dev
        encoded = sequencer.questions(questions)
        return Labelled(encoded.alternatives, [question.answer for question in questions])

    def _report(
        self, what: str, sequencer: Sequencer, texts: Iterable[Text], cut: int
    ) -> dict[str, Any]:
        if cut:
            logger.info("%s: %s pair(s) cut to the length that is set", what, f"{cut:,}")
        if not self.setup.method.has_events:
            return {"pairs_cut": cut}
        found = (sequencer.in_graph(verb.lemma) for text in texts for verb in text.verbs)
        return {"pairs_cut": cut, "coverage": evaluation.coverage(what, collections.Counter(found))}

    def _prepared(
        self, architecture: Architecture, task: Task, stage: EncoderTraining, report: dict[str, Any]
    ) -> Prepared:
        boosts = adapters.boosts(self.settings.adapters)
        if stage.optimizer == "bertadam":
            # Its steps are four times as long in a short run. Boosted in full, they can make
            # every score the same.
            boosts = {name: boost / 4 for name, boost in boosts.items()}
        boosts |= LINK_BOOST if architecture.config.links else {}
        task = dataclasses.replace(task, optimizer=optimizers.boosted(task.optimizer, boosts))
        trainer = self.store.trainer(task, {MODEL: architecture.shapes})
        return Prepared(architecture, trainer, report)
