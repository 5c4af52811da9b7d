"""The model that a run starts from: published, random, or what an earlier run fine-tuned from."""

import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import NamedTuple

from etils.epath import Path
from jaxtyping import PyTree

from coins_jax.core import files, stages
from coins_jax.core.errors import UserError
from coins_jax.core.passes import Hardware
from coins_jax.core.stages import HISTORY
from erec_jax import methods, pretrained
from erec_jax.bert import BertConfig
from erec_jax.choice import Chooser
from erec_jax.cloze import Cloze
from erec_jax.corpus_stages import read_tagged
from erec_jax.data.splits import Splits
from erec_jax.run import INTERMEDIATE, PRETRAINING, Run, digests
from erec_jax.settings import Settings
from erec_jax.training import Architecture
from erec_jax.vocabulary import Vocabulary

logger = logging.getLogger(__name__)


class Origin(NamedTuple):
    """The model that a run starts from, and what identifies it."""

    bert: BertConfig
    vocabulary: Vocabulary
    params: Callable[[], PyTree]
    hash: Callable[[], str]
    # The hash of the `data.choices` that it has trained on, if any.
    choices: str = ""


def open_earlier_run(settings: Settings, splits: Splits, hardware: Hardware) -> Run:
    workdir = Path(settings.init_from).expanduser()
    stored = stages.read_run_config(workdir, "erec")["settings"]
    has_choices = stored["data"].get("choices")
    if not (methods.find(stored["method"]).learns_from or has_choices) or stored["init_from"]:
        raise UserError(
            f"init_from={workdir} did not run stage 2 or train on data.choices before its "
            "fine-tuning, or had an init_from itself; name another workdir"
        )
    for key in ("method", "tagger", "alignment", "upstream_seed"):
        if stored[key] != getattr(settings, key):
            raise UserError(f"init_from={workdir} has {key}={stored[key]}; set the same here")
    earlier = Run.open(workdir, INTERMEDIATE if has_choices else PRETRAINING, hardware=hardware)
    if settings.pooling not in ("auto", theirs := earlier.bert.pooling):
        raise UserError(f"init_from={workdir} has pooling={theirs}; set the same here")
    chosen_on = earlier.history("chosen_on")
    for question in splits.test:
        if not chosen_on.isdisjoint(digests(question.keys)):
            raise UserError(
                f"{question.where}: init_from chose its checkpoint by this test question; "
                "keep that run's split, or train without init_from"
            )
    if not digests(splits.held_out) <= earlier.history("held_out"):
        trained = trained_pairs(earlier)
        for question in splits.dev + splits.test:
            if not trained.isdisjoint(digests(pair.key for pair in question.revealing_pairs())):
                raise UserError(
                    f"{question.where}: init_from trained on a pair of this dev or test question; "
                    "remove the question, or train without init_from"
                )
        if earlier.method.has_events:
            logger.warning("The graph of init_from was built without leaving out these questions.")
    return earlier


def trained_pairs(run: Run) -> set[str]:
    """Digests of the pairs seen before fine-tuning. An export has these in place of their text."""
    history = files.read_json(run.workdir / HISTORY)
    found = {*history.get("choices", ()), *history.get("pairs", ())}
    if "pairs" not in history and run.method.learns_from:
        found |= digests(pair.key for pair in read_tagged(run.workdir).pairs)
    return found


def find_origin(settings: Settings, splits: Splits, earlier: Run | None) -> Origin:
    if earlier:
        stage, params = upstream_stage(earlier), functools.partial(upstream_params, earlier)
        digest = functools.partial(stages.outcome_hash, earlier.workdir, stage)
        identity = stages.read_run_config(earlier.workdir)["identity"]
        choices = identity.get("content of data.choices", "")
        return Origin(earlier.bert, earlier.vocabulary, params, digest, choices)
    origin = _untrained(settings, splits)
    # BERT scores best at [CLS], which its next-sentence head has learnt to read.
    suits_blank = origin.bert.family == "roberta" and settings.task == "copa"
    if settings.pooling == "cls" or (settings.pooling == "auto" and not suits_blank):
        return origin
    vocabulary = Cloze(origin.vocabulary.tokenizer)
    return origin._replace(
        bert=dataclasses.replace(origin.bert, cloze=True),
        vocabulary=vocabulary,
        params=lambda: (params := origin.params()) and vocabulary.with_heads(params),
    )


def _untrained(settings: Settings, splits: Splits) -> Origin:
    if settings.model == "random":
        vocabulary = Vocabulary.learn(
            (t for q in splits.train for t in (q.premise, *q.choices)), 1000
        )
        bert = BertConfig(vocabulary.size, layers=2, width=32, heads=2, inner_width=64)
        return Origin(bert, vocabulary, dict, lambda: "random")
    found = pretrained.find(settings.model)
    return Origin(found.config, found.vocabulary, found.params, found.hash)


def upstream_stage(run: Run) -> str:
    """The last of the run's own finished stages that trained BERT before fine-tuning, if any."""
    return next((s for s in (INTERMEDIATE, PRETRAINING) if stages.is_finished(run.workdir, s)), "")


def upstream_params(run: Run) -> PyTree:
    """What the next stage keeps of that stage's model."""
    if (stage := upstream_stage(run)) == INTERMEDIATE:
        return run.trained(stage, Architecture(Chooser, run.config).shapes)
    shapes = Architecture(run.method.model, run.config).shapes
    kept = [*run.method.kept, *["next_sentence"] * run.kind.keep_head]
    return run.trained(stage, {part: shapes[part] for part in kept if part in shapes})
