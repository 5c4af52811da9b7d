"""The baselines that train the backbone on commonsense knowledge before stories."""

import abc
import functools
import logging
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from etils.epath import Path
from jaxtyping import PyTree

from coins_jax.core.errors import UserError
from coins_jax.core.training.batching import draw
from coins_jax.core.training.trainer import Trainer
from coins_jax.core.workflow import stages
from coins_jax.core.workflow.stages import Stage
from coins_jax.data.conceptnet import read_conceptnet
from coins_jax.data.knowledge import read_atomic, read_omcs
from coins_jax.data.splits import Corpus
from coins_jax.methods import costs
from coins_jax.methods.base import Start
from coins_jax.methods.gpt2 import PlainGPT2
from coins_jax.settings import LAST_STAGE

logger = logging.getLogger(__name__)

KNOWLEDGE = "knowledge"
MOST_DEV_SENTENCES = 200


class GlucoseGPT2(PlainGPT2):
    """Starts from COINS's annotator, and sees no rule after that."""

    annotates = True

    def earlier_stages(self, corpus: Corpus, start: Start) -> list[Stage]:
        if start.earlier:
            return []
        return [self.annotator.stage(corpus, start.pretrained, start.annotator)]

    def initial(self, start: Start) -> PyTree:
        return self.annotator.trained()


class _OnSentences(PlainGPT2):
    """Language modelling on all tokens of some sentences, one to a sequence."""

    @abc.abstractmethod
    def sentences(self) -> Iterable[str]: ...

    @functools.cached_property
    def _split(self) -> tuple[list[str], list[str]]:
        settings, vocabulary = self.settings, self.vocabulary
        texts, seed = list(dict.fromkeys(self.sentences())), settings.data.split_seed
        if len(texts) < 2:
            raise UserError(
                f"method={settings.method} finds {len(texts)} sentence(s) in "
                f"data.{' and data.'.join(self.inputs)}; name files that hold more"
            )
        held_out = min(MOST_DEV_SENTENCES, math.ceil(settings.data.held_out * len(texts)))
        if most := settings.knowledge.max_sentences:
            texts = draw(texts, texts, most + held_out, seed)
        dev = set(draw(texts, texts, min(max(1, held_out), len(texts) - 1), seed))
        for text in texts:
            if len(vocabulary.encode(text)) >= self.backbones.config.window:
                raise UserError(f"{text[:60]!r}... is longer than the model's window; shorten it")
        return [text for text in texts if text not in dev], sorted(dev)

    def _trainer(self) -> Trainer:
        # The backbone has learnt that a text follows its end token.
        prompt = np.array([self.vocabulary.marks.end])
        train, dev = (
            [{KNOWLEDGE: [[self.sequencer.pair(prompt, self.vocabulary.encode(t))]]} for t in texts]
            for texts in self._split
        )
        return self.backbones.trainer(
            train, dev, self.settings.knowledge, self.settings.upstream_seed
        )

    def earlier_stages(self, corpus: Corpus, start: Start) -> list[Stage]:
        if start.earlier:
            return []

        def train(folder: Path) -> dict[str, Any]:
            summary = self._trainer().train(lambda: {KNOWLEDGE: start.pretrained()}, folder)
            return summary | {"sentences": len(self._split[0])}

        is_done = stages.is_finished(self.store.workdir, KNOWLEDGE)
        tokens = 0 if is_done else costs.knowledge(self.settings, self._split[0])
        return [Stage(KNOWLEDGE, train, tokens, dry_trainer=self._trainer, ignores=LAST_STAGE)]

    def initial(self, start: Start) -> PyTree:
        return self.backbones.trained(KNOWLEDGE, KNOWLEDGE)


class KnowledgeEnhanced(_OnSentences):
    """KE (Guan et al., 2020), without its classifier of fake stories."""

    inputs = "conceptnet", "atomic"

    def sentences(self) -> Iterable[str]:
        conceptnet, atomic = map(self.required, self.inputs)
        return [*(triple.sentence for triple in read_conceptnet(conceptnet)), *read_atomic(atomic)]


class GPT2OMCS(_OnSentences):
    inputs = "omcs", "conceptnet"

    def sentences(self) -> Iterable[str]:
        data = self.settings.data
        if data.omcs or not data.conceptnet:
            return read_omcs(self.required("omcs"))
        logger.info("data.omcs is not set: taking the sentences behind ConceptNet's triples.")
        return (triple.source for triple in read_conceptnet(data.conceptnet) if triple.source)
