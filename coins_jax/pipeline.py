"""The whole of `train`: read and check everything, then run the stages that are not yet done."""

import dataclasses
import importlib.metadata
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

import coins_jax
from coins_jax import costs, evaluation, gpt2, pretrained
from coins_jax.core import files, runtime, stages
from coins_jax.core.errors import UserError
from coins_jax.core.stages import PREDICTIONS, RESULTS, Stage
from coins_jax.core.tables import data_files
from coins_jax.data import splits
from coins_jax.data.splits import Corpus, History
from coins_jax.data.stories import story_to_json
from coins_jax.gpt2 import GPT2Config
from coins_jax.methods import method_of
from coins_jax.methods.base import Method
from coins_jax.run import HISTORY, TEST, TOKENIZER, Run, Start
from coins_jax.settings import Settings
from coins_jax.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "tokenizers", "numpy")


class _Origin(NamedTuple):
    """The model that a run starts from, and what identifies it."""

    architecture: GPT2Config
    vocabulary: Vocabulary
    start: Start
    hash: str


def train(
    settings: Settings, workdir: Path, *, redo: str | None = None, reuse: bool = False
) -> dict[str, Any]:
    """Runs or continues the pipeline in `workdir`, and returns what it writes to results.json."""
    settings = dataclasses.replace(settings, data=splits.with_sample(settings.data))
    earlier = _earlier_run(settings) if settings.init_from else None
    corpus = splits.build_corpus(settings, earlier.history() if earlier else History())
    origin = _origin(settings, corpus, earlier)
    run = Run(workdir, settings, origin.architecture, origin.vocabulary)
    method = method_of(run)
    annotated = {annotation.story for annotation in corpus.annotations if method.uses_rules}
    for story in (*corpus.stories, *annotated):
        method.check(story)
    pipeline = method.training_stages(corpus, origin.start) + _scoring_stages(method, corpus)

    names = [stage.name for stage in pipeline]
    if redo and redo not in names:
        raise UserError(f"--redo={redo}: no such stage; use one of {', '.join(names)}")

    inputs = {f"data.{name}": value for name, value in corpus.report["inputs"].items()}
    inputs["init_from" if earlier else "model"] = origin.hash
    if settings.data.rules:
        inputs["data.rules"] = files.hash_files(map(Path, data_files(settings.data.rules)))
    config = {
        "settings": dataclasses.asdict(settings),
        "architecture": dataclasses.asdict(run.config),
        "identity": settings.identity() | {f"content of {key}": h for key, h in inputs.items()},
    }
    code = files.hash_files(sorted(Path(coins_jax.__file__).parent.rglob("*.py")))
    with stages.claim(workdir, config, [TOKENIZER, HISTORY, TEST, *names]):
        pending = stages.plan(workdir, pipeline, code, redo=redo, reuse=reuse)
        _announce(run, corpus, pending)
        if pending:
            with files.replacing(workdir / TOKENIZER) as file:
                file.write(run.vocabulary.tokenizer.to_str())
            files.write_json(workdir / HISTORY, corpus.history._asdict())
            files.write_lines(workdir / TEST, map(story_to_json, corpus.test))
        for stage in pending:
            stages.run(workdir, stage, code)
        if pending or not (workdir / RESULTS).exists():
            files.write_json(workdir / RESULTS, _results(run, corpus, pipeline, code))
    return files.read_json(workdir / RESULTS)


def _earlier_run(settings: Settings) -> Run:
    earlier = Run.open(Path(settings.init_from).expanduser())
    for key in ("method", "rules"):
        if (theirs := getattr(earlier.settings, key)) != getattr(settings, key):
            raise UserError(f"init_from={settings.init_from} has {key}={theirs}; set the same here")
    earlier.require(method_of(earlier).stage)
    return earlier


def _origin(settings: Settings, corpus: Corpus, earlier: Run | None) -> _Origin:
    if earlier:
        stage = method_of(earlier).stage
        identity = stages.read_run_config(earlier.workdir)["identity"]
        trained = stages.read_record(earlier.workdir, stage)["summary"]
        start = Start(lambda: earlier.params(stage, Method.writer), earlier)
        digest = files.hash_texts([repr(identity), repr(trained)])
        return _Origin(earlier.config, earlier.vocabulary, start, digest)
    if settings.model == "random":
        texts = [text for story in corpus.train for text in story.sentences]
        texts += [rule for each in corpus.annotator_train for rule in each.effect + each.cause]
        vocabulary = Vocabulary.learn(texts, 1000)
        config = GPT2Config(vocabulary.size, layers=2, width=64, heads=2, inner_width=256)
        start = Start(lambda: gpt2.random_params(config, settings.upstream_seed), None)
        return _Origin(config, vocabulary, start, "random")
    found = pretrained.find(settings.model)
    start = Start(found.params, None)
    return _Origin(found.config, found.vocabulary, start, files.hash_files(found.files))


def _scoring_stages(method: Method, corpus: Corpus) -> list[Stage]:
    predictions = method.run.workdir / PREDICTIONS

    def generate(folder: Path) -> dict[str, Any]:
        completions = evaluation.generate(method, corpus.test, folder)
        files.write_lines(predictions, completions)
        return {"stories": len(completions)}

    def score(folder: Path) -> dict[str, Any]:
        return evaluation.evaluate(method, corpus.test, files.read_json_lines(predictions), folder)

    tokens = costs.generation(method.run.settings, corpus.test, rules=method.uses_rules)
    return [Stage("generation", generate, tokens), Stage("metrics", score, 0.7 * tokens)]


def _announce(run: Run, corpus: Corpus, pending: Sequence[Stage]) -> None:
    def counts(values: dict[str, int]) -> str:
        return ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in values.items())

    report = corpus.report
    if report["bundled_sample"]:
        logger.info(
            "No data named: using the bundled sample, a few model-written stories and rules. "
            "Its scores say nothing about real data."
        )
    logger.info(
        "Data: %s", counts({name: split["size"] for name, split in report["splits"].items()})
    )
    logger.info("Removed: %s", counts(report["removed"]))
    if not pending:
        logger.info("Every stage has finished in %s.", run.workdir)
        return
    weights = sum(leaf.size for leaf in jax.tree.leaves(run.shapes))
    # Whole stages reach about 0.6 of the speed of a bare matrix product.
    minutes_per_token = 2 * weights / (0.6 * runtime.matmul_speed(run.config.dtype)) / 60
    logger.info(
        "To run in %s on %s, at a rough estimate for one device: %s",
        run.config.dtype,
        jax.default_backend(),
        ", ".join(f"{s.name} {max(1, s.tokens * minutes_per_token):,.0f} min" for s in pending),
    )


def _results(run: Run, corpus: Corpus, pipeline: Sequence[Stage], code: str) -> dict[str, Any]:
    records = {stage.name: stages.read_record(run.workdir, stage.name) for stage in pipeline}
    scores = records["metrics"].pop("summary")
    settings = run.settings
    return scores | {
        "run": {key: getattr(settings, key) for key in ("method", "task", "seed", "upstream_seed")}
        | {"dtype": run.config.dtype},
        "data": corpus.report,
        "stages": {
            name: {
                "code": record["code"],
                "seconds": record["seconds"],
                **record.get("summary", {}),
            }
            for name, record in records.items()
        },
        "versions": {"coins-jax": coins_jax.__version__, "code": code}
        | {name: importlib.metadata.version(name) for name in LIBRARIES},
    }
