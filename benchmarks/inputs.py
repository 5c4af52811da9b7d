"""Real weights and text or, without COINS_JAX_DATA, seeded stand-ins of their shape."""

import dataclasses
import functools
import itertools
import os
import types
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from etils import epath
from jaxtyping import PyTree

from coins_jax import methods
from coins_jax.core.configs import Adapters, Dtype
from coins_jax.core.parallel.mesh import MeshShape
from coins_jax.data.records import Story
from coins_jax.data.splits import SAMPLE
from coins_jax.data.stories import read_stories, with_task_gap
from coins_jax.gpt2 import GPT2Config
from coins_jax.inputs.vocabulary import Vocabulary
from coins_jax.layouts import Limits
from coins_jax.methods.base import Method
from coins_jax.models import pretrained
from coins_jax.models.backbone import BackboneConfig
from coins_jax.models.llama import LlamaConfig
from coins_jax.settings import Choice, StoryTraining

DEVICE = "cuda" if jax.default_backend() == "gpu" else "cpu"
SMOLLM2 = LlamaConfig(49_160, layers=32, width=960, heads=15, inner_width=2560, kv_heads=5)


# What the benchmarks read of configs/coins.py, which cannot be loaded without ml_collections.
# The peers follow the paper's recipe.
SETTINGS = {
    "method": "coins",
    "recipe": "paper",
    "choice": Choice(),
    "model": "openai-community/gpt2",
    "dtype": "auto",
    "limits": Limits(sentence=32, rules=48, beam=5, rule_beam=1, repeat_penalty=2.0),
    "training": StoryTraining(1, 4, 1e-4, weight_decay=0.0, clip_norm=1.0, warmup=0.05),
    "dropout": 0.1,
    "attention_dropout": 0.0,
    "adapters": Adapters(),
    "added_token_boost": 10.0,
    "sentence_input": "full",
    "mesh": MeshShape(),
    "remat": False,
    "rows_per_device": 0,
    "decode_batch_size": 0,
    "checkpoint_minutes": 10.0,
}
# The changes that give the default recipe.
FORETELL = {"recipe": "foretell", "limits": dataclasses.replace(SETTINGS["limits"], rules=32)}


def seeded_params(shapes: PyTree) -> PyTree:
    """By NumPy, which need not compile anything to draw them."""
    rng = np.random.default_rng(0)

    def draw(path: tuple[Any, ...], array: Any) -> np.ndarray:
        return 0.02 * rng.standard_normal(array.shape, np.float32) + (path[-1].key == "scale")

    return jax.tree.map_with_path(draw, shapes)


def at_least(count: int, items: Iterable[Any]) -> list[Any]:
    """The bundled samples are too short, so they repeat."""
    return list(itertools.islice(itertools.cycle(items), count))


@dataclasses.dataclass
class Inputs:
    scratch: Path
    # A trained COINS model.
    trained: epath.Path | None = None
    dtype: Dtype = "auto"
    # Changes to `SETTINGS`.
    changes: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    # The stand-in for the published model.
    shape: BackboneConfig = GPT2Config(50_264)  # noqa: RUF009

    @property
    def data(self) -> Path | None:
        return Path(folder) if (folder := os.environ.get("COINS_JAX_DATA")) else None

    def path(self, real: str, sample: Path) -> str:
        return str(self.data / real if self.data else sample)

    @functools.cached_property
    def stories(self) -> list[Story]:
        found = read_stories(self.path("nsc/test_MASK_baseline.txt", SAMPLE / "train.csv"))
        return at_least(4096, (with_task_gap(story, "nsc") for story in found))

    def coins(self) -> tuple[Method, PyTree]:
        """COINS with the default settings, and the parameters that it would start from."""
        settings = types.SimpleNamespace(**{**SETTINGS, "dtype": self.dtype, **self.changes})
        create = functools.partial(methods.create, epath.Path(self.scratch), settings)
        if self.data:
            found = pretrained.find(settings.model)
            return create(found.config, found.vocabulary), found.params()
        texts = [*(text for story in self.stories for text in story.sentences)]
        vocabulary = Vocabulary.learn([*texts, (SAMPLE / "rules.csv").read_text()], 50_000)
        method = create(self.shape, vocabulary)
        return method, seeded_params(method.shapes())
