"""COINS's stages in order, with every input read and checked before any of them runs."""

import dataclasses
import functools
import pathlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from etils.epath import Path

from coins_jax import costs, evaluation, gpt2, methods, pretrained, report
from coins_jax.core import configs, files, hosts, registry, stages
from coins_jax.core.errors import UserError
from coins_jax.core.passes import Hardware
from coins_jax.core.pipeline import Pipeline
from coins_jax.core.stages import COUNTS, HISTORY, PREDICTIONS, TEST, TOKENIZER, Stage
from coins_jax.core.tables import data_files
from coins_jax.data import splits
from coins_jax.data.splits import Corpus, History
from coins_jax.data.stories import story_to_json
from coins_jax.gpt2 import GPT2Config
from coins_jax.methods import method_of
from coins_jax.methods.base import Method
from coins_jax.run import Run, Start
from coins_jax.settings import INPUTS, Analyses, Settings
from coins_jax.vocabulary import Vocabulary


class _Origin(NamedTuple):
    """The model that a run starts from, and what identifies it."""

    architecture: GPT2Config
    vocabulary: Vocabulary
    start: Start
    hash: Callable[[], str]


def build(values: Mapping[str, Any], workdir: Path, devices: int = 0) -> Pipeline:
    settings = configs.build(Settings, values)
    kind, hardware = methods.find(settings.method), Hardware.of(settings, devices)
    if not kind.uses_rules and (settings.analyses, settings.sentence_input) != (Analyses(), "full"):
        raise UserError(
            f"method={settings.method} has no rules to analyse or hide; "
            "leave analyses.* and sentence_input as they are"
        )
    settings = dataclasses.replace(settings, data=splits.with_sample(settings.data))
    earlier = _earlier_run(settings, hardware) if settings.init_from else None
    corpus = splits.build_corpus(settings, earlier.history() if earlier else History())
    origin = _origin(settings, corpus, earlier)
    run = Run(workdir, settings, origin.architecture, origin.vocabulary, hardware)
    method = kind(run)
    annotated = {annotation.story for annotation in corpus.annotations if method.annotates}
    for story in corpus.stories:
        method.check(story)
    for story in annotated:
        run.sequencer.check_window(story, run.config.window, rules=True)

    for name in method.inputs:
        if getattr(settings.data, name) == "-":
            raise UserError(f"data.{name} is read more than once; name a file, not standard input")

    def identity() -> dict[str, Any]:
        inputs = {f"data.{name}": value for name, value in corpus.report["inputs"].items()}
        inputs["init_from" if earlier else "model"] = origin.hash()
        for name in ("rules", *method.inputs):
            if path := getattr(settings.data, name):
                inputs[f"data.{name}"] = files.hash_files(data_files(path))
        return configs.identity(settings, INPUTS, inputs)

    return Pipeline(
        stages=method.training_stages(corpus, origin.start) + _scoring_stages(method, corpus),
        config={
            "system": "coins",
            "settings": dataclasses.asdict(settings),
            "architecture": dataclasses.asdict(run.config),
        },
        identity=identity,
        defaults=configs.defaults(settings),
        texts={
            TOKENIZER: run.vocabulary.tokenizer.to_str,
            HISTORY: lambda: files.to_line(corpus.history._asdict()),
            TEST: lambda: "".join(files.to_line(story_to_json(story)) for story in corpus.test),
        },
        run={key: getattr(settings, key) for key in ("method", "task", "seed", "upstream_seed")}
        | {"dtype": run.config.dtype},
        data=corpus.report,
        packages=[pathlib.Path(__file__).parent],
        weights=method.weights(),
        report=report.render,
        plugins=registry.foreign_sources(kind),
    )


def _earlier_run(settings: Settings, hardware: Hardware) -> Run:
    earlier = Run.open(Path(settings.init_from).expanduser(), hardware=hardware)
    for key in ("method", "rules"):
        if (theirs := getattr(earlier.settings, key)) != getattr(settings, key):
            raise UserError(f"init_from={settings.init_from} has {key}={theirs}; set the same here")
    stages.require_finished(earlier.workdir, method_of(earlier).stage)
    return earlier


def _origin(settings: Settings, corpus: Corpus, earlier: Run | None) -> _Origin:
    if earlier:
        stage = method_of(earlier).stage
        start = Start(lambda: earlier.params(stage, Method.writer), earlier)
        digest = functools.partial(stages.outcome_hash, earlier.workdir, stage)
        return _Origin(earlier.config, earlier.vocabulary, start, digest)
    if settings.model == "random":
        texts = [text for story in corpus.train for text in story.sentences]
        texts += [rule for each in corpus.annotator_train for rule in each.effect + each.cause]
        vocabulary = Vocabulary.learn(texts, 1000)
        config = GPT2Config(vocabulary.size, layers=2, width=64, heads=2, inner_width=256)
        start = Start(lambda: gpt2.random_params(config, settings.upstream_seed), None)
        return _Origin(config, vocabulary, start, lambda: "random")
    found = pretrained.find(settings.model)
    start = Start(found.params, None)
    return _Origin(found.config, found.vocabulary, start, found.hash)


def _scoring_stages(method: Method, corpus: Corpus) -> list[Stage]:
    predictions, analyse = method.run.workdir / PREDICTIONS, method.analyses(corpus)

    def generate(folder: Path) -> dict[str, Any]:
        completions = evaluation.generate(method, corpus.test, folder)
        hosts.on_leader(lambda: files.write_lines(predictions, completions))
        return {"stories": len(completions)}

    def score(folder: Path) -> dict[str, Any]:
        completions = files.read_json_lines(predictions)
        sections = evaluation.story_sections(method, corpus.test, completions, folder)
        sections |= analyse(folder)
        hosts.on_leader(lambda: files.write_lines(folder / COUNTS, [sections]))
        return evaluation.results(sections, completions)

    work, rules = (method.run.settings, corpus.test), method.uses_rules
    return [
        Stage(
            "generation",
            generate,
            costs.generation(*work, rules=rules),
            ignores=("analyses",),
            outputs=(PREDICTIONS,),
        ),
        Stage("metrics", score, costs.scoring(*work, rules=rules)),
    ]
