"""The model that a run starts from: published, random, or what an earlier run fine-tuned from."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from etils.epath import Path
from jaxtyping import PyTree

from coins_jax.core.errors import UserError
from coins_jax.core.io import files
from coins_jax.core.nn import parameters
from coins_jax.core.parallel.microbatches import Hardware
from coins_jax.core.text.leaks import digests
from coins_jax.core.training import checkpoints
from coins_jax.core.workflow import hub, origins, stages
from coins_jax.core.workflow.models import Base, ModelStore
from erec_jax import methods
from erec_jax.data.splits import Splits
from erec_jax.inputs.cloze import Cloze
from erec_jax.inputs.vocabulary import Vocabulary
from erec_jax.models import pretrained
from erec_jax.models.bert import BertConfig
from erec_jax.models.heads import Architecture, Chooser
from erec_jax.objectives.training import MODEL
from erec_jax.pipeline.corpus_stages import EVENTS, read_tagged
from erec_jax.pipeline.prediction import open_store
from erec_jax.pipeline.workdir import INTERMEDIATE, PRETRAINING, Setup, history
from erec_jax.settings import Settings

logger = logging.getLogger(__name__)


class Origin(NamedTuple):
    """The model that a run starts from, and what identifies it."""

    bert: BertConfig
    vocabulary: Vocabulary
    params: Callable[[], PyTree]
    hash: Callable[[], str]
    base: Base
    # The hash of the `data.choices` that it has trained on, if any.
    choices: str = ""
    # Refuses it if its weights are gone or damaged.
    require: Callable[[], object] = lambda: None
    # For `init_from`: that run's folder, digests of the pairs that it saw, and its lineage.
    workdir: Path | None = None
    pairs: Collection[str] = ()
    earlier_runs: Sequence[Mapping[str, Any]] = ()


def _earlier_setup(settings: Settings, workdir: Path) -> Setup:
    stored = stages.read_run_config(workdir, "erec")["settings"]
    has_choices = stored["data"]["choices"]
    if not (methods.find(stored["method"]).learns_from or has_choices) or stored["init_from"]:
        raise UserError(
            f"init_from={workdir} did not run stage 2 or train on data.choices before its "
            "fine-tuning, or had an init_from itself; name another workdir"
        )
    origins.require_same(settings, stored, "method", "tagger", "alignment", "upstream_seed")
    stages.require_finished(workdir, INTERMEDIATE if has_choices else PRETRAINING)
    earlier = Setup.read(workdir)
    if settings.pooling not in ("auto", theirs := earlier.bert.pooling):
        raise UserError(f"init_from={workdir} has pooling={theirs}; set the same here")
    if earlier.bert.links and not settings.links:
        raise UserError(f"init_from={workdir} has links=True; set the same here")
    return earlier


def _require_no_leak(workdir: Path, earlier: Setup, splits: Splits) -> None:
    chosen_on = history(workdir, "chosen_on")
    for question in splits.test:
        if not chosen_on.isdisjoint(digests(question.keys)):
            raise UserError(
                f"{question.where}: init_from chose its checkpoint by this test question; "
                "keep that run's split, or train without init_from"
            )
    if not digests(splits.held_out) <= history(workdir, "held_out"):
        trained = trained_pairs(workdir)
        for question in splits.dev + splits.test:
            if not trained.isdisjoint(digests(question.keys)):
                raise UserError(
                    f"{question.where}: init_from trained on a pair of this dev or test question; "
                    "remove the question, or train without init_from"
                )
        if earlier.method.has_events:
            logger.warning("The graph of init_from was built without leaving out these questions.")


def trained_pairs(workdir: Path) -> set[str]:
    """Digests of the pairs seen before fine-tuning. An export has these in place of their text."""
    found = history(workdir, "choices") | history(workdir, "pairs")
    if stages.is_finished(workdir, EVENTS):
        found |= digests(pair.key for pair in read_tagged(workdir).pairs)
    return found


def find_origin(settings: Settings, splits: Splits, workdir: Path, hardware: Hardware) -> Origin:
    def recall(digest: str, weights: Callable[[], NoReturn]) -> Origin:
        own, base = Setup.read(workdir), Base.of_run(open_store(workdir, hardware))
        origin = Origin(own.bert, own.vocabulary, weights, lambda: digest, base, require=weights)
        if not settings.init_from:
            return origin
        choices = "" if stages.read_record(workdir, INTERMEDIATE) else _choices_hash(workdir)
        return origin._replace(choices=choices, workdir=workdir, pairs=history(workdir, "pairs"))

    find = functools.partial(_earlier, hardware=hardware) if settings.init_from else _published
    return origins.find_or_recall(lambda: find(settings, splits), recall, workdir, settings)


def has_links(settings: Settings, origin: Origin, workdir: Path) -> bool:
    """A model that was trained without them stays so."""
    if not (settings.links and methods.find(settings.method).has_events):
        return False
    if (workdir / stages.CONFIG).is_file():
        return BertConfig(**stages.read_run_config(workdir, "erec")["architecture"]).links
    return origin.bert.links or not settings.init_from


def _choices_hash(workdir: Path) -> str:
    return stages.read_run_config(workdir)["identity"].get("content of data.choices", "")


def _earlier(settings: Settings, splits: Splits, hardware: Hardware) -> Origin:
    workdir = files.real(hub.locate(settings.init_from))
    earlier, store = _earlier_setup(settings, workdir), open_store(workdir, hardware)
    _require_no_leak(workdir, earlier, splits)
    stage = upstream_stage(workdir)
    return Origin(
        earlier.bert,
        earlier.vocabulary,
        functools.partial(upstream_params, earlier, store),
        functools.partial(stages.outcome_hash, workdir, stage),
        Base.of_run(store),
        _choices_hash(workdir),
        functools.partial(checkpoints.trained, workdir, stage),
        workdir,
        trained_pairs(workdir),
        origins.chain_from(workdir),
    )


def _published(settings: Settings, splits: Splits) -> Origin:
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

        def frozen(shapes: PyTree) -> PyTree:
            whole = Architecture(Chooser, bert).start_from({}, settings.upstream_seed)
            return parameters.select(whole, parameters.frozen(shapes))

        return Origin(bert, vocabulary, dict, lambda: "random", Base(copy=frozen))
    found = pretrained.find(settings.model)
    base = Base(found.reference if settings.adapters.rank else None)
    return Origin(found.config, found.vocabulary, found.params, found.hash, base)


def upstream_stage(workdir: Path) -> str:
    """The last of a run's own finished stages that trained BERT before fine-tuning, if any."""
    return next((s for s in (INTERMEDIATE, PRETRAINING) if stages.is_finished(workdir, s)), "")


def upstream_params(setup: Setup, store: ModelStore) -> PyTree:
    """What the next stage keeps of that stage's model."""
    config = setup.stored_encoding(store).config
    if (stage := upstream_stage(store.workdir)) == INTERMEDIATE:
        return store.trained(stage, MODEL, Architecture(Chooser, config).shapes)
    shapes = Architecture(setup.method.model, config).shapes
    kept = [*setup.method.kept, *["next_sentence"] * setup.keep_head]
    return store.trained(stage, MODEL, {part: shapes[part] for part in kept if part in shapes})
