"""EREC's stages in order, with every input read and checked before any of them runs."""

import dataclasses
import functools
import pathlib
from collections.abc import Mapping
from typing import Any

from etils.epath import Path

import coins_jax.core
from coins_jax.core import config_files, configs, registry
from coins_jax.core.errors import UserError
from coins_jax.core.io import files
from coins_jax.core.nn.work import training_cost
from coins_jax.core.parallel.microbatches import Hardware
from coins_jax.core.text.leaks import digests
from coins_jax.core.workflow.pipeline import Pipeline
from coins_jax.core.workflow.stages import (
    DIGESTS,
    HISTORY,
    PREDICTIONS,
    TEST,
    TOKENIZER,
    Stage,
    read_digests,
)
from erec_jax import methods
from erec_jax.data.questions import question_to_json
from erec_jax.data.records import keys_of
from erec_jax.data.splits import Splits, build_splits, with_sample
from erec_jax.graph.vectors import Vectors, read_vectors
from erec_jax.inputs.sequences import Sequencer
from erec_jax.models.heads import Architecture, Chooser
from erec_jax.pipeline import report
from erec_jax.pipeline.corpus_stages import Corpus, vectors_stage, write_vectors
from erec_jax.pipeline.model_stages import ModelStages
from erec_jax.pipeline.origin import find_origin, has_links
from erec_jax.pipeline.prediction import open_store
from erec_jax.pipeline.workdir import (
    FINE_TUNING,
    INTERMEDIATE,
    PRETRAINING,
    VECTORS,
    Encoding,
    Setup,
)
from erec_jax.settings import CHOICE_STAGES, CHOICES, INPUTS, LAST_STAGE, Settings

# For the time estimate.
USUAL_PAIR_TOKENS = 22


def build(values: Mapping[str, Any], workdir: Path, devices: int = 0) -> Pipeline:
    settings = with_sample(config_files.to_settings(Settings, "erec", values))
    method = methods.find(settings.method)
    hardware, splits = Hardware.of(settings, devices), build_splits(settings)
    origin = find_origin(settings, splits, workdir, hardware)
    earlier = origin.workdir
    corpus = (
        Corpus(settings, workdir, splits, method) if method.learns_from and not earlier else None
    )
    stored = dataclasses.asdict(settings)
    shape = dataclasses.replace(origin.bert, links=has_links(settings, origin, workdir))
    setup, store = Setup.of(stored, shape, origin.vocabulary), open_store(workdir, hardware)
    job = ModelStages(settings, setup, store, splits, origin, lambda: setup.stored_encoding(store))
    bert, tokens = setup.bert, _measure(settings, setup.sequencer(None), splits)

    def vectors() -> Vectors:
        return corpus.stand_in() if corpus else read_vectors((earlier or workdir) / VECTORS)

    # A dry run has no embeddings stage behind it.
    def stand_in() -> Encoding:
        return setup.encoding(vectors() if method.has_events else None, hardware.mesh)

    dry = dataclasses.replace(job, encode=functools.cache(stand_in))
    pipeline = origin.base.stages(store, Architecture(Chooser, bert).shapes) if bert.rank else []
    pipeline += corpus.stages() if corpus else []
    passes = training_cost(bert.rank)
    if corpus:
        pairs, stage = corpus.pair_count(), settings.pretraining
        probes = 1 + pairs // (stage.batch_size * (stage.probe_every or pairs))
        cost = stage.epochs * (passes * pairs * USUAL_PAIR_TOKENS + probes * tokens["dev"])
        pipeline.append(
            Stage(
                PRETRAINING,
                job.pretrain,
                cost,
                dry_trainer=lambda: dry.pretraining(corpus.sample).trainer,
                ignores=CHOICE_STAGES,
            )
        )
    elif earlier and method.has_events:
        found = vectors()
        pipeline.append(vectors_stage(workdir, lambda _: write_vectors(workdir, lambda: found)))
    if splits.choices and splits.report["inputs"]["choices"] != origin.choices:
        pipeline.append(
            Stage(
                INTERMEDIATE,
                job.train_on_choices,
                settings.intermediate.epochs * passes * tokens["choices"],
                dry_trainer=lambda: dry.intermediate().trainer,
                ignores=LAST_STAGE,
            )
        )
    cost = settings.fine_tuning.epochs * (passes * tokens["train"] + tokens["dev"])
    pipeline += [
        Stage(FINE_TUNING, job.fine_tune, cost, dry_trainer=lambda: dry.fine_tuning().trainer),
        Stage(
            "evaluation",
            job.evaluate,
            tokens["test"],
            outputs=(PREDICTIONS,),
            dry_load=dry.evaluation_load,
        ),
    ]

    if corpus and corpus.hides_training_questions:
        pipeline = [
            stage._replace(ignores=tuple(set(stage.ignores) - set(CHOICES))) for stage in pipeline
        ]

    remembered = files.Digests(read_digests(workdir))
    inputs = splits.report["inputs"] | (corpus.hashes(remembered) if corpus else {})

    def identity() -> dict[str, Any]:
        hashes = {f"data.{name}": value for name, value in inputs.items()}
        hashes["init_from" if earlier else "model"] = origin.hash()
        # `auto` and what it stands for are the same run.
        settled = {"pooling": bert.pooling, "links": bert.links}
        return configs.identity(settings, INPUTS, hashes) | settled

    history = {
        "trained": sorted(digests(keys_of(splits.train + splits.choices))),
        "choices": sorted(digests(keys_of(splits.choices))),
        "pairs": sorted(origin.pairs),
        "chosen_on": sorted(digests(keys_of(splits.dev))),
        "held_out": sorted(digests(splits.held_out)),
    }
    return Pipeline(
        stages=pipeline,
        config={
            "system": "erec",
            "settings": stored,
            "architecture": dataclasses.asdict(bert),
            "base": origin.base.reference,
            "earlier_runs": origin.earlier_runs,
            DIGESTS: remembered.of_large_files,
        },
        identity=identity,
        require_origin=origin.require,
        texts={
            TOKENIZER: setup.vocabulary.tokenizer.to_str,
            HISTORY: lambda: files.to_line(history),
            TEST: lambda: "".join(files.to_line(question_to_json(q)) for q in splits.test),
        },
        run={key: stored[key] for key in ("method", "task", "seed", "upstream_seed", "tagger")}
        | {"dtype": bert.dtype, "int8": bert.int8},
        data=splits.report | {"inputs": inputs},
        packages=[pathlib.Path(__file__).parents[1], pathlib.Path(coins_jax.core.__file__).parent],
        weights=bert.layers * bert.width * (4 * bert.width + 2 * bert.inner_width),
        report=report.render,
        plugins=registry.foreign_sources(type(method)),
    )


def _measure(settings: Settings, plain: Sequencer, splits: Splits) -> dict[str, int]:
    """The tokens of each split. Refuses lengths and questions that the model cannot read."""
    window, shortest = plain.window, plain.vocabulary.markers + 2
    for key in (PRETRAINING, INTERMEDIATE, settings.task):
        if (length := getattr(settings, key).length) and not shortest <= length <= window:
            raise UserError(f"{key}.length={length} is not allowed; give {shortest} to {window}")
    encoded = {
        "train": plain.questions(splits.train, settings.fine_tuning.length),
        "choices": plain.questions(splits.choices, settings.intermediate.length),
        "dev": plain.questions(splits.dev),
        "test": plain.questions(splits.test),
    }
    return {
        name: sum(len(each.tokens) for question in found.alternatives for each in question)
        for name, found in encoded.items()
    }
