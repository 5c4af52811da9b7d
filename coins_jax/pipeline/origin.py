"""The model that a run starts from: published, random, or an earlier run's."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
from etils.epath import Path
from jaxtyping import Float

from coins_jax import methods
from coins_jax.core.io import files
from coins_jax.core.nn import parameters
from coins_jax.core.nn.parameters import Params
from coins_jax.core.parallel.microbatches import Hardware
from coins_jax.core.workflow import hub, origins, stages
from coins_jax.core.workflow.models import Base
from coins_jax.data.splits import Corpus, History
from coins_jax.inputs.vocabulary import Vocabulary
from coins_jax.methods.annotation import ANNOTATOR
from coins_jax.methods.base import Start
from coins_jax.models import pretrained
from coins_jax.models.backbone import BackboneConfig
from coins_jax.settings import Settings


class Origin(NamedTuple):
    architecture: BackboneConfig
    vocabulary: Vocabulary
    start: Start
    # Identifies it.
    hash: Callable[[], str]
    base: Base
    # Refuses it if its weights are gone or damaged.
    require: Callable[[], object] = lambda: None
    history: History = History()
    earlier_runs: Sequence[Mapping[str, Any]] = ()


def find_origin(settings: Settings, workdir: Path, hardware: Hardware) -> Origin | None:
    """None for a random model, whose tokenizer has to wait for the data."""
    if not settings.init_from and settings.model == "random":
        return None
    return origins.find_or_recall(
        lambda: _earlier(settings, hardware) if settings.init_from else _published(settings),
        functools.partial(_recalled, settings, workdir, hardware),
        workdir,
        settings,
    )


def _new_params(settings: Settings, config: BackboneConfig, vocabulary: Vocabulary) -> Params:
    config = methods.configured(config, settings, vocabulary)
    return config.random_params(settings.upstream_seed)


def _published(settings: Settings) -> Origin:
    found = pretrained.find(settings.model)
    config, vocabulary, rank = found.config, found.vocabulary, settings.adapters.rank

    def start() -> Params:
        params = _new_params(settings, config, vocabulary) if rank else found.params()
        if settings.recipe != "paper" or not methods.find(settings.method).annotates:
            return params
        shifts = _towards_words((found.params() if rank else params)["token_table"], vocabulary)
        if rank:
            params["added_rows"]["token_table"] += shifts
        else:
            params["token_table"][list(config.added)] += shifts
        return params

    base = Base(found.reference) if rank else Base()
    return Origin(config, vocabulary, Start(start), found.hash, base)


def _towards_words(
    table: Float[np.ndarray, "rows width"], vocabulary: Vocabulary
) -> Float[np.ndarray, "added width"]:
    """What turns `[EFFECT]` and `[CAUSE]` into those words, which the paper's code has there.

    If both start at the mean, a model is slow to learn which relation it is asked for.
    """
    marks = vocabulary.marks
    shifts = np.zeros((len(marks.added), table.shape[1]), np.float32)
    for mark, word in ((marks.effect, "Effect"), (marks.cause, "Cause")):
        # An export has learnt its own.
        if mark >= vocabulary.published_size:
            shifts[marks.added.index(mark)] = table[vocabulary.encode(word)].mean(0) - table[mark]
    return shifts


def random_origin(settings: Settings, corpus: Corpus) -> Origin:
    texts = [text for story in corpus.train for text in story.sentences]
    texts += [rule for each in corpus.annotator_train for rule in each.effect + each.cause]
    vocabulary = Vocabulary.learn(texts, 1000)
    config = pretrained.tiny_config(vocabulary.size)

    def frozen(shapes: Params) -> Params:
        whole = config.random_params(settings.upstream_seed)
        return parameters.select(whole, parameters.frozen(shapes))

    start = Start(functools.partial(_new_params, settings, config, vocabulary))
    return Origin(config, vocabulary, start, lambda: "random", Base(copy=frozen))


def _earlier(settings: Settings, hardware: Hardware) -> Origin:
    workdir = files.real(hub.locate(settings.init_from))
    theirs, ours = methods.load(workdir, hardware=hardware), methods.find(settings.method)
    is_alike = theirs.settings.method == settings.method
    has_annotator = ours.annotates and theirs.annotator.is_trained
    must_agree = {
        "method": not (theirs.has_backbone and ours.has_backbone),
        **dict.fromkeys(("recipe", "rules"), has_annotator or (is_alike and ours.uses_rules)),
    }
    keys = (key for key, matters in must_agree.items() if matters)
    origins.require_same(settings, dataclasses.asdict(theirs.settings), *keys)
    stages.require_finished(workdir, theirs.stage)
    start = Start(
        functools.partial(theirs.backbones.trained, theirs.stage, theirs.writer),
        theirs if is_alike else None,
        theirs.annotator.trained if has_annotator else None,
    )
    return Origin(
        theirs.backbones.config,
        theirs.vocabulary,
        start,
        functools.partial(stages.outcome_hash, workdir, theirs.stage),
        Base.of_run(theirs.store),
        lambda: list(map(theirs.store.checkpoint, [theirs.stage, *[ANNOTATOR] * has_annotator])),
        History.read(workdir / stages.HISTORY),
        origins.chain_from(workdir),
    )


def _recalled(
    settings: Settings,
    workdir: Path,
    hardware: Hardware,
    digest: str,
    gone: Callable[[], NoReturn],
) -> Origin:
    own = methods.load(workdir, hardware=hardware)
    base = Base.of_run(own.store)
    origin = Origin(own.backbones.config, own.vocabulary, Start(gone), lambda: digest, base, gone)
    if not settings.init_from:
        return origin
    is_alike = origins.earlier_runs(workdir)[0].get("method", settings.method) == settings.method
    start = Start(gone, own if is_alike else None, gone if own.annotator.is_trained else None)
    # The run's own history holds the earlier one's, and gives the same splits.
    return origin._replace(start=start, history=History.read(workdir / stages.HISTORY))
