"""A workdir opened for use: its tokenizer, event vectors and trained model."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import numpy as np
from etils.epath import Path
from jax.sharding import Mesh
from jaxtyping import PyTree

from coins_jax.core import checkpoints, stages
from coins_jax.core.configs import Dtype
from coins_jax.core.errors import UserError
from coins_jax.core.files import hash_texts, read_json
from coins_jax.core.mesh import MeshShape, make_mesh, place, replicated, state_shardings
from coins_jax.core.passes import Hardware
from coins_jax.core.runtime import resolve_dtype
from coins_jax.core.stages import HISTORY, TOKENIZER
from erec_jax import methods
from erec_jax.bert import BertConfig, Table
from erec_jax.choice import Chooser
from erec_jax.cloze import Cloze
from erec_jax.data.records import Question, Task
from erec_jax.events import TaggerName
from erec_jax.graph.vectors import Vectors, read_vectors
from erec_jax.sequences import Encoded, Sequencer
from erec_jax.settings import Alignment
from erec_jax.training import MODEL, Architecture, score
from erec_jax.vocabulary import Vocabulary

EMBEDDINGS, PRETRAINING, FINE_TUNING = "embeddings", "pretraining", "fine_tuning"
INTERMEDIATE = "intermediate"
VECTORS = Path(EMBEDDINGS, "vectors.npz")


@dataclasses.dataclass(frozen=True)
class Kind:
    """The settings that a trained model cannot be used without."""

    method: str
    task: Task
    tagger: TaggerName
    alignment: Alignment
    dtype: Dtype
    keep_head: bool = False

    @classmethod
    def of(cls, settings: dict[str, Any]) -> Self:
        names = {field.name for field in dataclasses.fields(cls)}
        return cls(**{name: value for name, value in settings.items() if name in names})


@dataclasses.dataclass(frozen=True)
class Run:
    workdir: Path
    kind: Kind
    # Without the event stream, whose width the vectors tell.
    bert: BertConfig
    vocabulary: Vocabulary
    hardware: Hardware
    # For a dry run, which has no embeddings stage behind it.
    stand_in: Callable[[], Vectors] | None = None

    @classmethod
    def open(
        cls,
        workdir: Path,
        stage: str = FINE_TUNING,
        dtype: Dtype | None = None,
        hardware: Hardware | None = None,
    ) -> Self:
        """A workdir or an export, which must have finished `stage`, on this machine's devices."""
        stored = stages.read_run_config(workdir, "erec")
        stages.require_finished(workdir, stage)
        kind = Kind.of(stored["settings"] | ({"dtype": dtype} if dtype else {}))
        bert, vocabulary = (
            BertConfig(**stored["architecture"]),
            Vocabulary.load(workdir / TOKENIZER),
        )
        vocabulary = Cloze(vocabulary.tokenizer) if bert.cloze else vocabulary
        return cls(workdir, kind, bert, vocabulary, hardware or Hardware(make_mesh(MeshShape())))

    @functools.cached_property
    def method(self) -> methods.Method:
        return methods.find(self.kind.method)

    @functools.cached_property
    def sequencer(self) -> Sequencer:
        kind, vectors = self.kind, None
        if self.method.has_events:
            vectors = self.stand_in() if self.stand_in else read_vectors(self.workdir / VECTORS)
        return Sequencer(self.vocabulary, self.bert.window, vectors, kind.tagger, kind.alignment)

    @functools.cached_property
    def table(self) -> Table:
        """The frozen event vectors, after a row of zeros."""
        found = self.sequencer.vectors
        table = np.pad(found.vectors, [(1, 0), (0, 0)]) if found else np.zeros((1, 0), np.float32)
        mesh = self.hardware.mesh
        return place(table, replicated(mesh)) if isinstance(mesh, Mesh) else table

    @property
    def config(self) -> BertConfig:
        dtype = resolve_dtype(self.kind.dtype)
        return dataclasses.replace(self.bert, event_width=self.table.shape[1], dtype=dtype)

    def trained(self, stage: str, shapes: PyTree) -> PyTree:
        shardings = state_shardings({MODEL: shapes}, self.hardware.mesh)
        return checkpoints.trained(self.workdir, stage).restore({MODEL: shapes}, shardings)[MODEL]

    @functools.cached_property
    def params(self) -> PyTree:
        return self.trained(FINE_TUNING, Architecture(Chooser, self.config).shapes)

    def history(self, name: str) -> set[str]:
        """Digests of the keys of what was `trained` on, `chosen_on` (dev) or `held_out`."""
        return set(read_json(self.workdir / HISTORY)[name])

    def predict(self, questions: Sequence[Question]) -> list[dict[str, Any]]:
        encoded = self.sequencer.questions(questions)
        chooser = Architecture(Chooser, self.config)
        scores = score(chooser, self.params, self.table, encoded.alternatives, self.hardware)
        if not np.isfinite(np.concatenate(scores)).all():
            raise UserError(f"{self.workdir}: the model's scores are not finite; train it again")
        return [
            {
                "id": question.name,
                "choice": int(found.argmax()) + 1,
                "scores": found.tolist(),
                "events": self._events(question, encoded),
            }
            for question, found in zip(questions, scores, strict=True)
        ]

    def _events(self, question: Question, encoded: Encoded) -> list[dict[str, Any]]:
        return [
            {"part": part, **verb._asdict(), "in_graph": self.sequencer.in_graph(verb.lemma)}
            for part, text in question.parts.items()
            for verb in encoded.texts[text].verbs
        ]


def digests(keys: Iterable[str]) -> set[str]:
    """A workdir's history holds no text."""
    return {hash_texts([key]) for key in keys}
