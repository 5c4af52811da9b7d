"""A workdir opened for use: its settings, tokenizer and trained models."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

import jax
from jaxtyping import PyTree

from coins_jax import gpt2
from coins_jax.core import configs, stages
from coins_jax.core.batching import map_in_batches
from coins_jax.core.files import read_json
from coins_jax.core.mesh import MeshShape, make_mesh
from coins_jax.core.optimizers import Training
from coins_jax.core.progress import progress
from coins_jax.core.runtime import resolve_dtype
from coins_jax.core.stages import HISTORY, TOKENIZER
from coins_jax.core.trainer import Hardware, Trainer, best_params
from coins_jax.data.splits import History
from coins_jax.gpt2 import GPT2, GPT2Config
from coins_jax.sequences import Sequencer
from coins_jax.settings import Settings
from coins_jax.training import Item, language_task
from coins_jax.vocabulary import Vocabulary

Input = TypeVar("Input")
Result = TypeVar("Result")


class Run:
    def __init__(
        self, workdir: Path, settings: Settings, architecture: GPT2Config, vocabulary: Vocabulary
    ):
        self.workdir, self.settings, self.vocabulary = workdir, settings, vocabulary
        self.config = dataclasses.replace(
            architecture, dropout=settings.dropout, dtype=resolve_dtype(settings.dtype)
        )
        self.sequencer = Sequencer(vocabulary, settings.limits)
        self.batch_size = settings.decode_batch_size or (
            16 if jax.default_backend() == "cpu" else 64
        )
        self.hardware = Hardware(
            make_mesh(settings.mesh), settings.rows_per_device, settings.checkpoint_minutes
        )

    @classmethod
    def open(cls, workdir: Path, *, dtype: str | None = None, batch_size: int = 0) -> Self:
        """The run in `workdir`, on this machine's devices whichever it was trained on."""
        stored = stages.read_run_config(workdir, "coins")
        values = dict(configs.flatten(stored["settings"]))
        values |= {"dtype": dtype or values["dtype"], "decode_batch_size": batch_size}
        settings = dataclasses.replace(
            configs.build(Settings, values), mesh=MeshShape(), rows_per_device=0
        )
        architecture = GPT2Config(**stored["architecture"])
        return cls(workdir, settings, architecture, Vocabulary.load(workdir / TOKENIZER))

    def history(self) -> History:
        return History(
            **{name: set(keys) for name, keys in read_json(self.workdir / HISTORY).items()}
        )

    @functools.cached_property
    def shapes(self) -> PyTree:
        return jax.eval_shape(lambda: gpt2.random_params(self.config, 0))

    def params(self, stage: str, model: str) -> PyTree:
        """The parameters of `model` that did best on dev in `stage`."""
        return best_params(self.workdir / stage, {model: self.shapes}, self.hardware)[model]

    def decoder(self, stage: str, model: str) -> GPT2:
        return gpt2.for_decoding(self.config, self.params(stage, model))

    def train(
        self,
        folder: Path,
        train: Sequence[Item],
        dev: Sequence[Item],
        initial: Callable[[str], PyTree],
        training: Training,
        seed: int,
    ) -> dict[str, Any]:
        """Trains the models that the items name, each from `initial(name)`."""
        task = language_task(
            train,
            dev,
            self.config,
            self.vocabulary.marks,
            training,
            added_token_boost=self.settings.added_token_boost,
            seed=seed,
        )
        trainer = Trainer(task, dict.fromkeys(train[0], self.shapes), self.hardware)
        return trainer.train(lambda: {name: initial(name) for name in train[0]}, folder)

    def decode(
        self,
        work: Callable[[Sequence[Input], int], Sequence[Result]],
        items: Sequence[Input],
        size: Callable[[Input], Any],
        journal: Path,
        *,
        unit: str = "story",
        rows_per_story: int = 1,
    ) -> list[Result]:
        """`work` on all items, with a progress bar, going on from what `journal` holds."""
        with progress(journal.stem, len(items), unit) as bar:
            batch_size = rows_per_story * self.batch_size
            return map_in_batches(
                work, items, size=size, batch_size=batch_size, bar=bar, journal=journal
            )


class Start(NamedTuple):
    """Where training begins: pretrained weights, or the models of an `init_from` run."""

    pretrained: Callable[[], PyTree]
    earlier: Run | None
