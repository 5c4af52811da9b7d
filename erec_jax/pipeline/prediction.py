"""A fine-tuned model answering questions."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from etils.epath import Path
from jaxtyping import PyTree

from coins_jax.core.configs import Dtype
from coins_jax.core.errors import UserError
from coins_jax.core.parallel.mesh import MeshShape, make_mesh
from coins_jax.core.parallel.microbatches import Hardware
from coins_jax.core.workflow import stages
from coins_jax.core.workflow.models import ModelStore
from erec_jax.data.records import Question
from erec_jax.inputs.sequences import Encoded
from erec_jax.models import pretrained
from erec_jax.models.heads import Architecture, Chooser
from erec_jax.objectives.training import MODEL, narrowed, score
from erec_jax.pipeline.workdir import FINE_TUNING, Encoding, Setup

Prediction = dict[str, Any]


def open_store(workdir: Path, hardware: Hardware | None = None) -> ModelStore:
    """On this machine's devices, whichever it was trained on."""
    return ModelStore(workdir, hardware or Hardware(make_mesh(MeshShape())), pretrained.find)


@dataclasses.dataclass(frozen=True)
class Predictor:
    setup: Setup
    encoding: Encoding
    params: PyTree
    hardware: Hardware

    @classmethod
    def load(cls, workdir: Path, dtype: Dtype | None = None) -> Self:
        """From a workdir or an export."""
        stages.read_run_config(workdir, "erec")
        stages.require_finished(workdir, FINE_TUNING)
        return cls.of(Setup.read(workdir, dtype), open_store(workdir))

    @classmethod
    def of(cls, setup: Setup, store: ModelStore) -> Self:
        encoding = setup.stored_encoding(store)
        params = store.params(FINE_TUNING, MODEL, Architecture(Chooser, encoding.config).shapes)
        return cls(setup, encoding, params, store.hardware)

    @functools.cached_property
    def _narrowed(self) -> PyTree:
        return narrowed(self.params, self.encoding.config)

    def predict(self, questions: Sequence[Question]) -> list[Prediction]:
        sequencer, config, table = self.encoding
        encoded, chooser = sequencer.questions(questions), Architecture(Chooser, config)
        scores = score(chooser, self._narrowed, table, encoded.alternatives, self.hardware)
        if not np.isfinite(np.concatenate(scores)).all():
            raise UserError("the model's scores are not finite; train it again")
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
        in_graph = self.encoding.sequencer.in_graph
        return [
            {"part": part, **verb._asdict(), "in_graph": in_graph(verb.lemma)}
            for part, text in question.parts.items()
            for verb in encoded.texts[text].verbs
        ]
