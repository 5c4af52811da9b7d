"""The stages that end in silver rules: get an annotator and decode them, or take ready ones."""

import functools
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from etils.epath import Path

from coins_jax import costs, rules
from coins_jax.core import hosts, stages
from coins_jax.core.checkpoints import Checkpoint
from coins_jax.core.errors import UserError
from coins_jax.core.files import write_lines
from coins_jax.core.stages import Stage
from coins_jax.core.trainer import Trainer
from coins_jax.data import silver
from coins_jax.data.records import RELATIONS, Story
from coins_jax.data.silver import RuleSets
from coins_jax.data.splits import Corpus
from coins_jax.run import Run, Start
from coins_jax.settings import LAST_STAGE

logger = logging.getLogger(__name__)

ANNOTATOR, SILVER, SILVER_FILE = "annotator", "silver", "rules.jsonl"
_IGNORED = (*LAST_STAGE, "method", "knowledge")


def silver_stages(run: Run, corpus: Corpus, start: Start) -> list[Stage]:
    settings = run.settings
    if settings.data.rules:
        ready = _read_ready_rules(run, corpus)
        return [Stage(SILVER, functools.partial(_store, run, corpus.stories, ready))]

    def decode(folder: Path) -> dict[str, Any]:
        return _store(run, corpus.stories, annotate(run, corpus.stories, folder), folder)

    stage = Stage(SILVER, decode, costs.silver(settings, corpus.stories), ignores=_IGNORED)
    return [annotator_stage(run, corpus, start, ", or give data.rules or init_from"), stage]


def annotator_stage(run: Run, corpus: Corpus, start: Start, other_remedy: str = "") -> Stage:
    if start.earlier and has_annotator(start.earlier):
        return Stage(
            ANNOTATOR, functools.partial(_adopt_annotator, start.earlier), ignores=_IGNORED
        )
    if not corpus.annotator_train:
        raise UserError(
            "data.glucose is not set; name GLUCOSE's files with --config.data.glucose=PATH"
            + other_remedy
        )
    return Stage(
        ANNOTATOR,
        functools.partial(_train_annotator, run, corpus, start),
        costs.annotator(run.settings, corpus.annotator_train),
        rehearsal=lambda: _trainer(run, corpus),
        ignores=(*_IGNORED, "silver_beam", "limits.beam", "limits.rule_beam"),
    )


def has_annotator(run: Run) -> bool:
    return stages.is_finished(run.workdir, ANNOTATOR)


def stored_rules(run: Run) -> dict[str, RuleSets]:
    """None are stored in an export."""
    path = run.workdir / SILVER / SILVER_FILE
    return silver.read_silver(str(path), run.settings.rules) if path.parent.exists() else {}


def lacking(run: Run, story: Story, known: Mapping[str, RuleSets]) -> list[rules.Request]:
    sets = known.get(story.key, {})
    return [request for request in rules.needed(run.sequencer, story) if request not in sets]


def annotate(run: Run, stories: Sequence[Story], folder: Path) -> dict[str, RuleSets]:
    """Silver rules by story key: what the annotator writes when it sees each story whole."""
    keys, prompts = [], []
    for story in stories:
        whole = run.sequencer.view(story, missing=())
        for request in rules.needed(run.sequencer, story):
            keys.append((story.key, request))
            prompts.append(run.sequencer.rule_prompt(whole, *request))
    annotator, beam = run.decoder(ANNOTATOR, ANNOTATOR), run.settings.annotator_beam
    written = rules.write_rules(run, annotator, prompts, beam, folder, SILVER)
    known: dict[str, RuleSets] = {}
    for (key, request), texts in zip(keys, written, strict=True):
        known.setdefault(key, {})[request] = texts
    return known


def _trainer(run: Run, corpus: Corpus) -> Trainer:
    train, dev = (
        list(map(run.sequencer.annotator_examples, split))
        for split in (corpus.annotator_train, corpus.annotator_dev)
    )
    return run.trainer(train, dev, run.settings.annotator, run.settings.upstream_seed)


def _train_annotator(run: Run, corpus: Corpus, start: Start, folder: Path) -> dict[str, Any]:
    cut = _count_cut(run, [s for each in corpus.annotations for s in (each.effect, each.cause)])
    return _trainer(run, corpus).train(lambda: {ANNOTATOR: start.pretrained()}, folder) | cut


def _adopt_annotator(earlier: Run, folder: Path) -> dict[str, Any]:
    """Copies an earlier run's annotator, so that this workdir stands alone."""
    Checkpoint(folder).save({ANNOTATOR: earlier.params(ANNOTATOR, ANNOTATOR)})
    return {"from": "init_from"}


def _read_ready_rules(run: Run, corpus: Corpus) -> dict[str, RuleSets]:
    path = run.settings.data.rules
    ready = silver.read_silver(path, run.settings.rules)
    for name, stories in (("train", corpus.train), ("dev", corpus.dev)):
        for story in stories:
            for slot, relation in lacking(run, story, ready):
                raise UserError(
                    f"{story.where}: {path} has no {RELATIONS[relation]} rules for sentence "
                    f"{slot + 1} of this story; add them, or give data.glucose instead"
                )
        if not any(ready[s.key][r] for s in stories for r in rules.needed(run.sequencer, s)):
            raise UserError(f"{path}: every rule set of the {name} stories is empty; fill them in")
    return ready


def _store(
    run: Run, stories: Sequence[Story], known: Mapping[str, RuleSets], folder: Path
) -> dict[str, Any]:
    covered = [story for story in stories if story.key in known]
    records = (silver.to_record(story, run.settings.rules, known[story.key]) for story in covered)
    hosts.on_leader(lambda: write_lines(folder / SILVER_FILE, records))
    sets = [texts for story in covered for texts in known[story.key].values()]
    return {"stories": len(covered), "rule_sets": len(sets)} | _count_cut(run, sets)


def _count_cut(run: Run, sets: Sequence[Sequence[str]]) -> dict[str, int]:
    limit = run.settings.limits.rules
    if cut := sum(len(run.vocabulary.join_rules(texts)) > limit for texts in sets):
        logger.info("%d rule set(s) are longer than limits.rules=%d and are cut", cut, limit)
    return {"rule_sets_cut": cut}
