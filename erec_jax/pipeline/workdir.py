"""What a workdir tells of its model, apart from the parameters."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np
from etils.epath import Path
from jax.sharding import AbstractMesh, Mesh

from coins_jax.core.configs import Dtype
from coins_jax.core.io.files import read_json
from coins_jax.core.nn.precision import resolve_dtype, uses_int8
from coins_jax.core.parallel.mesh import place, replicated
from coins_jax.core.workflow import stages
from coins_jax.core.workflow.models import ModelStore
from coins_jax.core.workflow.stages import HISTORY, TOKENIZER
from erec_jax import methods
from erec_jax.data.events import TaggerName
from erec_jax.data.records import Task
from erec_jax.graph.vectors import Vectors, read_vectors
from erec_jax.inputs.cloze import Cloze
from erec_jax.inputs.sequences import Sequencer
from erec_jax.inputs.vocabulary import Vocabulary
from erec_jax.models.bert import BertConfig, Table
from erec_jax.settings import Alignment

EMBEDDINGS, PRETRAINING, FINE_TUNING = "embeddings", "pretraining", "fine_tuning"
INTERMEDIATE = "intermediate"
VECTORS = Path(EMBEDDINGS, "vectors.npz")


class Encoding(NamedTuple):
    """How texts reach an encoder of `config`."""

    sequencer: Sequencer
    config: BertConfig
    table: Table


@dataclasses.dataclass(frozen=True)
class Setup:
    """The settings that a trained model cannot be used without."""

    method_name: str
    task: Task
    tagger: TaggerName
    alignment: Alignment
    keep_head: bool
    # Without the event stream, whose width the vectors tell.
    bert: BertConfig
    vocabulary: Vocabulary

    @classmethod
    def of(cls, settings: Mapping[str, Any], bert: BertConfig, vocabulary: Vocabulary) -> Self:
        bert = dataclasses.replace(
            bert,
            dropout=settings["dropout"],
            dtype=resolve_dtype(settings["dtype"]),
            int8=uses_int8(settings["dtype"]),
            remat=settings["remat"],
            rank=settings["adapters"]["rank"],
        )
        kept = {key: settings[key] for key in ("task", "tagger", "alignment", "keep_head")}
        return cls(settings["method"], **kept, bert=bert, vocabulary=vocabulary)

    @classmethod
    def read(cls, workdir: Path, dtype: Dtype | None = None) -> Self:
        stored = stages.read_run_config(workdir, "erec")
        bert = BertConfig(**stored["architecture"])
        vocabulary = Vocabulary.load(workdir / TOKENIZER)
        settings = stored["settings"] | ({"dtype": dtype} if dtype else {})
        return cls.of(settings, bert, Cloze(vocabulary.tokenizer) if bert.cloze else vocabulary)

    @property
    def method(self) -> methods.Method:
        return methods.find(self.method_name)

    def sequencer(self, vectors: Vectors | None) -> Sequencer:
        return Sequencer(self.vocabulary, self.bert.window, vectors, self.tagger, self.alignment)

    def encoding(self, vectors: Vectors | None, mesh: Mesh | AbstractMesh) -> Encoding:
        # Row 0 stands for no event.
        table = np.pad(vectors.vectors, [(1, 0), (0, 0)]) if vectors else np.zeros((1, 0), "f")
        return Encoding(
            self.sequencer(vectors),
            dataclasses.replace(self.bert, event_width=table.shape[1]),
            place(table, replicated(mesh)) if isinstance(mesh, Mesh) else table,
        )

    def stored_encoding(self, store: ModelStore) -> Encoding:
        vectors = read_vectors(store.workdir / VECTORS) if self.method.has_events else None
        return self.encoding(vectors, store.hardware.mesh)


def history(workdir: Path, name: str) -> set[str]:
    """Digests of the keys of what was `trained` on, `chosen_on` (dev) or `held_out`."""
    return set(read_json(workdir / HISTORY).get(name, ()))
