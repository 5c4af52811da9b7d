"""A run's backbones, which all have one shape: to train, to read back and to decode with."""

import dataclasses
from collections.abc import Sequence

import jax

from coins_jax.core.nn.parameters import Params
from coins_jax.core.parallel.mesh import mesh_of
from coins_jax.core.training.trainer import Trainer
from coins_jax.core.workflow.models import ModelStore
from coins_jax.inputs.sequences import Item
from coins_jax.models.backbone import Backbone, BackboneConfig
from coins_jax.settings import StoryTraining
from coins_jax.training import Boosts, LanguageLoss, language_task


@dataclasses.dataclass(frozen=True)
class Backbones:
    config: BackboneConfig
    store: ModelStore
    boosts: Boosts

    def trainer(
        self,
        train: Sequence[Item],
        dev: Sequence[Item],
        training: StoryTraining,
        seed: int,
        loss: type[LanguageLoss] = LanguageLoss,
    ) -> Trainer:
        """For the models that the items name."""
        task = language_task(train, dev, self.config, training, self.boosts, seed=seed, loss=loss)
        return self.store.trainer(task, dict.fromkeys(train[0], self.config.shapes))

    def trained(self, stage: str, name: str) -> Params:
        return self.store.trained(stage, name, self.config.shapes)

    def decoder(self, stage: str, name: str, beside: Backbone | None = None) -> Backbone:
        """Whole on each of this host's devices. It shares any frozen weights with `beside`."""
        where = stage, name, self.config.shapes, mesh_of(jax.local_devices())
        if beside and self.config.rank:
            return beside.with_adapters(self.store.trained(*where))
        return self.config.for_decoding(self.store.params(*where))
