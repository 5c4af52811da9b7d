"""EREC's stages in order, with every input read and checked before any of them runs."""

import dataclasses
import pathlib
from collections.abc import Mapping
from typing import Any

from etils.epath import Path

import coins_jax.core
from coins_jax.core import configs, files, registry
from coins_jax.core.errors import UserError
from coins_jax.core.passes import Hardware
from coins_jax.core.pipeline import Pipeline
from coins_jax.core.runtime import resolve_dtype
from coins_jax.core.stages import HISTORY, PREDICTIONS, TEST, TOKENIZER, Stage
from erec_jax import methods, report
from erec_jax.corpus_stages import Corpus, write_vectors
from erec_jax.data.questions import question_to_json
from erec_jax.data.splits import Splits, build_splits, with_sample
from erec_jax.graph.vectors import Vectors, read_vectors
from erec_jax.model_stages import ModelStages
from erec_jax.origin import find_origin, open_earlier_run
from erec_jax.run import (
    EMBEDDINGS,
    FINE_TUNING,
    INTERMEDIATE,
    PRETRAINING,
    VECTORS,
    Kind,
    Run,
    digests,
)
from erec_jax.sequences import Sequencer
from erec_jax.settings import CHOICE_STAGES, INPUTS, LAST_STAGE, Settings

# For the time estimate: a backward pass costs two forward ones.
TRAINING_COST, USUAL_PAIR_TOKENS = 3, 22


def build(values: Mapping[str, Any], workdir: Path, devices: int = 0) -> Pipeline:
    settings = with_sample(configs.build(Settings, values))
    method = methods.find(settings.method)
    hardware, splits = Hardware.of(settings, devices), build_splits(settings)
    earlier = open_earlier_run(settings, splits, hardware) if settings.init_from else None
    corpus = (
        Corpus(settings, workdir, splits, method) if method.learns_from and not earlier else None
    )
    origin = find_origin(settings, splits, earlier)
    stored = dataclasses.asdict(settings)
    bert = dataclasses.replace(origin.bert, dropout=settings.dropout, remat=settings.remat)
    run = Run(workdir, Kind.of(stored), bert, origin.vocabulary, hardware)
    job, tokens = ModelStages(settings, run, splits, origin), _measure(settings, run, splits)

    def vectors() -> Vectors:
        return corpus.stand_in() if corpus else read_vectors(Path(settings.init_from) / VECTORS)

    dry = dataclasses.replace(job, run=dataclasses.replace(run, stand_in=vectors))
    pipeline = corpus.stages() if corpus else []
    if corpus:
        pairs, stage = corpus.pair_count(), settings.pretraining
        probes = 1 + pairs // (stage.batch_size * (stage.probe_every or pairs))
        cost = stage.epochs * (TRAINING_COST * pairs * USUAL_PAIR_TOKENS + probes * tokens["dev"])
        pipeline.append(
            Stage(
                PRETRAINING,
                job.pretrain,
                cost,
                rehearsal=lambda: dry.pretraining(corpus.sample).trainer,
                ignores=CHOICE_STAGES,
            )
        )
    elif earlier and method.has_events:
        found = vectors()
        pipeline.append(Stage(EMBEDDINGS, lambda _: write_vectors(workdir, lambda: found)))
    if splits.choices and splits.report["inputs"]["choices"] != origin.choices:
        pipeline.append(
            Stage(
                INTERMEDIATE,
                job.train_on_choices,
                settings.intermediate.epochs * TRAINING_COST * tokens["choices"],
                rehearsal=lambda: dry.intermediate().trainer,
                ignores=LAST_STAGE,
            )
        )
    cost = settings.fine_tuning.epochs * (TRAINING_COST * tokens["train"] + tokens["dev"])
    pipeline += [
        Stage(FINE_TUNING, job.fine_tune, cost, rehearsal=lambda: dry.fine_tuning().trainer),
        Stage("evaluation", job.evaluate, tokens["test"], outputs=(PREDICTIONS,)),
    ]

    inputs = splits.report["inputs"] | (corpus.hashes() if corpus else {})

    def identity() -> dict[str, Any]:
        hashes = {f"data.{name}": value for name, value in inputs.items()}
        hashes["init_from" if earlier else "model"] = origin.hash()
        # `auto` and what it stands for are the same run.
        return configs.identity(settings, INPUTS, hashes) | {"pooling": bert.pooling}

    trained = splits.train + splits.choices
    history = {
        "trained": sorted(digests(key for question in trained for key in question.keys)),
        "choices": sorted(digests(p.key for q in splits.choices for p in q.revealing_pairs())),
        "chosen_on": sorted(digests(key for question in splits.dev for key in question.keys)),
        "held_out": sorted(digests(splits.held_out)),
    }
    return Pipeline(
        stages=pipeline,
        config={"system": "erec", "settings": stored, "architecture": dataclasses.asdict(bert)},
        identity=identity,
        defaults=configs.defaults(settings),
        texts={
            TOKENIZER: run.vocabulary.tokenizer.to_str,
            HISTORY: lambda: files.to_line(history),
            TEST: lambda: "".join(files.to_line(question_to_json(q)) for q in splits.test),
        },
        run={key: stored[key] for key in ("method", "task", "seed", "upstream_seed", "tagger")}
        | {"dtype": resolve_dtype(settings.dtype)},
        data=splits.report | {"inputs": inputs},
        packages=[pathlib.Path(file).parent for file in (__file__, coins_jax.core.__file__)],
        weights=bert.layers * bert.width * (4 * bert.width + 2 * bert.inner_width),
        report=report.render,
        plugins=registry.foreign_sources(type(method)),
    )


def _measure(settings: Settings, run: Run, splits: Splits) -> dict[str, int]:
    """The tokens of each split. Refuses lengths and questions that the model cannot read."""
    window, shortest = run.bert.window, run.vocabulary.markers + 2
    for key in (PRETRAINING, INTERMEDIATE, settings.task):
        if (length := getattr(settings, key).length) and not shortest <= length <= window:
            raise UserError(f"{key}.length={length} is not allowed; give {shortest} to {window}")
    plain = Sequencer(run.vocabulary, window, None, settings.tagger, settings.alignment)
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
