"""The stages that run BERT: pre-training, fine-tuning and evaluation."""

import collections
import dataclasses
import logging
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from jaxtyping import PyTree

from coins_jax.core import files
from coins_jax.core.stages import PREDICTIONS
from coins_jax.core.trainer import Task, Trainer
from erec_jax import evaluation
from erec_jax.choice import Chooser, choice_task
from erec_jax.corpus_stages import read_tagged
from erec_jax.data.splits import Splits
from erec_jax.origin import Origin, pretrained_encoder
from erec_jax.pretraining import Pretrainer, pretraining_task
from erec_jax.run import Run
from erec_jax.sequences import Text, count_cut
from erec_jax.settings import Settings
from erec_jax.training import MODEL, Architecture, Labelled

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class ModelStages:
    settings: Settings
    run: Run
    splits: Splits
    origin: Origin

    def pretrain(self, folder: Path) -> dict[str, Any]:
        run, training, seed = self.run, self.settings.pretraining, self.settings.upstream_seed
        pairs, verbs = read_tagged(run.workdir)
        texts = run.sequencer.texts([text for pair in pairs for text in pair], verbs)
        encoded = [(texts[first], texts[second]) for first, second in pairs]
        report = self._report("stage 2 pairs", texts.values(), count_cut(encoded, training.length))
        task = pretraining_task(
            run.config, run.table, training, run.sequencer, encoded, self._dev(), seed
        )
        return report | self._train(
            folder, task, Architecture(Pretrainer, run.config), self.origin.params
        )

    def fine_tune(self, folder: Path) -> dict[str, Any]:
        run, settings, questions = self.run, self.settings, self.splits.train
        encoded = run.sequencer.questions(questions, settings.fine_tuning.length)
        report = self._report("training questions", encoded.texts.values(), encoded.pairs_cut)
        train = Labelled(encoded.alternatives, [question.answer for question in questions])
        task = choice_task(
            run.config, run.table, settings.fine_tuning, train, self._dev(), settings.seed
        )
        has_stage_two = settings.method != "bert" and not settings.init_from
        start = (lambda: pretrained_encoder(run)) if has_stage_two else self.origin.params
        return report | self._train(folder, task, Architecture(Chooser, run.config), start)

    def evaluate(self, folder: Path) -> dict[str, Any]:
        questions = self.splits.test
        predictions = list(evaluation.predict(self.run, questions, len(questions)))
        files.write_lines(self.run.workdir / PREDICTIONS, predictions)
        return evaluation.evaluate(self.run, questions, predictions)

    def _dev(self) -> Labelled:
        questions = self.splits.dev
        encoded = self.run.sequencer.questions(questions)
        return Labelled(encoded.alternatives, [question.answer for question in questions])

    def _report(self, what: str, texts: Iterable[Text], cut: int) -> dict[str, Any]:
        if cut:
            logger.info("%s: %s pair(s) cut to the length that is set", what, f"{cut:,}")
        if self.settings.method != "erec":
            return {"pairs_cut": cut}
        found = (self.run.sequencer.in_graph(verb.lemma) for text in texts for verb in text.verbs)
        return {"pairs_cut": cut, "coverage": evaluation.coverage(what, collections.Counter(found))}

    def _train(
        self, folder: Path, task: Task, architecture: Architecture, start: Callable[[], PyTree]
    ) -> dict[str, Any]:
        def initial() -> dict[str, PyTree]:
            return {MODEL: architecture.start_from(start(), task.seed)}

        summary = Trainer(task, {MODEL: architecture.shapes}, self.run.hardware).train(
            initial, folder
        )
        accuracy = round(100 * (1 - summary.pop("dev_error")), 6)
        return summary | {"dev_accuracy": accuracy}
