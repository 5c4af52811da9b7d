"""The choice systems that `method` chooses among. They differ in stage 2 and in their events."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from coins_jax.core import registry
from coins_jax.core.training import trainer
from erec_jax.inputs.sequences import Sequencer, Text
from erec_jax.models.bert import BertConfig, Table
from erec_jax.models.heads import Chooser, EntailmentClassifier, Pretrainer
from erec_jax.objectives.choice import choice_loss, choice_task
from erec_jax.objectives.entailment import entailment_task
from erec_jax.objectives.pretraining import pretraining_task
from erec_jax.objectives.training import Labelled
from erec_jax.settings import Settings

METHODS = {
    "erec": "erec_jax.methods:Erec",
    "no_events": "erec_jax.methods:NoEvents",
    "bert": "erec_jax.methods:Method",
    "causal_bert": "erec_jax.methods:CausalBert",
    "trans_bert": "erec_jax.methods:TransBert",
}


class StageTwoData(NamedTuple):
    """What stage 2 has to work with."""

    settings: Settings
    config: BertConfig
    table: Table
    sequencer: Sequencer
    pairs: Sequence[tuple[Text, Text]]
    # The label of each pair, if they come from `data.nli`.
    labels: Sequence[int]
    # The dev questions of the final task.
    dev: Labelled


class Method:
    """Plain BERT, which has no stage 2."""

    has_events: ClassVar[bool] = False
    # The key of `data` that stage 2 trains on, its model, and the parts that fine-tuning keeps.
    learns_from: ClassVar[Literal["pairs", "nli"] | None] = None
    model: ClassVar[type[Any]] = Pretrainer
    kept: ClassVar[tuple[str, ...]] = ("encoder",)
    # The loss of fine-tuning.
    loss = staticmethod(choice_loss)

    def stage_two(self, data: StageTwoData) -> trainer.Task:
        raise NotImplementedError("a method that learns from data must say how")


class NoEvents(Method):
    learns_from = "pairs"

    def stage_two(self, data: StageTwoData) -> trainer.Task:
        settings, config, table, sequencer, pairs, _, dev = data
        return pretraining_task(
            config, table, settings.pretraining, sequencer, pairs, dev, settings.upstream_seed
        )


class Erec(NoEvents):
    has_events = True


class CausalBert(Method):
    """A true pair must beat itself with another cause, and with another effect."""

    learns_from, model, kept = "pairs", Chooser, ("encoder", "score")

    def stage_two(self, data: StageTwoData) -> trainer.Task:
        settings, config, table, sequencer, pairs, _, dev = data
        stage, seed = settings.pretraining, settings.upstream_seed
        offsets = np.random.default_rng(seed).integers(1, len(pairs), (len(pairs), 2))
        others = (offsets + np.arange(len(pairs))[:, None]) % len(pairs)
        rivals = [
            [(cause, effect), (pairs[one][0], effect), (cause, pairs[two][1])]
            for (cause, effect), (one, two) in zip(pairs, others.tolist(), strict=True)
        ]
        joined = [[sequencer.join(*pair, stage.length) for pair in each] for each in rivals]
        shared = {key: value for key, value in vars(stage).items() if key in vars(settings.copa)}
        training = dataclasses.replace(settings.copa, loss="margin", **shared)
        return choice_task(config, table, training, Labelled(joined, [0] * len(pairs)), dev, seed)


class TransBert(Method):
    learns_from, model = "nli", EntailmentClassifier

    def stage_two(self, data: StageTwoData) -> trainer.Task:
        settings, config, table, sequencer, pairs, labels, _ = data
        stage = settings.pretraining
        joined = [sequencer.join(*pair, stage.length) for pair in pairs]
        return entailment_task(config, table, stage, joined, labels, settings.upstream_seed)


def find(name: str) -> Method:
    return registry.find("erec_jax.methods", METHODS, name)()
