"""COINS's stages in order, with every input read and checked before any of them runs."""

import contextlib
import dataclasses
import functools
import pathlib
from collections.abc import Mapping
from typing import Any

from etils.epath import Path

from coins_jax import methods
from coins_jax.core import config_files, configs, registry
from coins_jax.core.errors import UserError
from coins_jax.core.io import files
from coins_jax.core.io.reading import data_files
from coins_jax.core.parallel import hosts
from coins_jax.core.parallel.microbatches import Hardware
from coins_jax.core.workflow import hub, stages
from coins_jax.core.workflow.pipeline import Pipeline
from coins_jax.core.workflow.stages import COUNTS, HISTORY, PREDICTIONS, TEST, TOKENIZER, Stage
from coins_jax.data import splits
from coins_jax.data.splits import Corpus, History
from coins_jax.data.stories import story_to_json
from coins_jax.evaluation.sections import stories_to_judge, with_judge
from coins_jax.methods import costs
from coins_jax.methods.base import Method
from coins_jax.pipeline import evaluation, report
from coins_jax.pipeline.origin import find_origin, random_origin
from coins_jax.settings import CHOICE_KEYS, INPUTS, Analyses, Settings


def build(values: Mapping[str, Any], workdir: Path, devices: int = 0) -> Pipeline:
    settings = config_files.to_settings(Settings, "coins", values)
    settings = settings.following(_stored_settings(workdir, settings.init_from))
    kind, hardware = methods.find(settings.method), Hardware.of(settings, devices)
    if not kind.uses_rules and (settings.analyses, settings.sentence_input) != (Analyses(), "full"):
        raise UserError(
            f"method={settings.method} has no rules to analyse or hide; "
            "leave analyses.* and sentence_input as they are"
        )
    if settings.adapters.rank and not kind.has_backbone:
        raise UserError(f"method={settings.method} has no backbone to adapt; set adapters.rank=0")
    settings = dataclasses.replace(settings, data=splits.with_sample(settings))
    origin = find_origin(settings, workdir, hardware)
    corpus = splits.build_corpus(settings, origin.history if origin else History())
    origin = origin or random_origin(settings, corpus)
    method = methods.create(workdir, settings, origin.architecture, origin.vocabulary, hardware)
    config = method.backbones.config
    annotated = {each.story for each in corpus.annotations if method.annotates}
    for story in corpus.stories:
        method.check(story)
    for story in annotated:
        method.sequencer.check_window(story, config.window, rules=True)

    for name in method.inputs:
        if getattr(settings.data, name) == "-":
            raise UserError(f"data.{name} is read more than once; name a file, not standard input")

    def identity() -> dict[str, Any]:
        inputs = {f"data.{name}": value for name, value in corpus.report["inputs"].items()}
        inputs["init_from" if settings.init_from else "model"] = origin.hash()
        for name in ("rules", *method.inputs):
            if path := getattr(settings.data, name):
                inputs[f"data.{name}"] = files.hash_files(data_files(path))
        # A run of the paper's recipe is the same as before there was another.
        unused = (*CHOICE_KEYS, "recipe") if settings.recipe == "paper" else ()
        kept = configs.identity(settings, (*INPUTS, *unused, "attention_dropout"), inputs)
        return kept | {"dropout": config.dropout}

    return Pipeline(
        stages=[
            *origin.base.stages(method.store, config.shapes),
            *method.training_stages(corpus, origin.start),
            *_scoring_stages(method, corpus),
        ],
        config={
            "system": "coins",
            "settings": dataclasses.asdict(settings),
            "architecture": dataclasses.asdict(config),
            "base": origin.base.reference,
            "earlier_runs": origin.earlier_runs,
        },
        identity=identity,
        require_origin=origin.require,
        texts={
            TOKENIZER: method.vocabulary.tokenizer.to_str,
            HISTORY: lambda: files.to_line(corpus.history._asdict()),
            TEST: lambda: "".join(files.to_line(story_to_json(story)) for story in corpus.test),
        },
        run={key: getattr(settings, key) for key in ("method", "task", "seed", "upstream_seed")}
        | {"dtype": config.dtype, "int8": config.int8},
        data=corpus.report,
        packages=[pathlib.Path(__file__).parents[1]],
        weights=method.weights(),
        report=report.render,
        plugins=registry.foreign_sources(kind),
    )


def _stored_settings(workdir: Path, init_from: str) -> Mapping[str, Any]:
    for place in (files.real(workdir), *filter(None, [init_from])):
        with contextlib.suppress(UserError):
            return stages.read_run_config(hub.locate(place), "coins")["settings"]
    return {}


def _scoring_stages(method: Method, corpus: Corpus) -> list[Stage]:
    predictions, analyse = method.store.workdir / PREDICTIONS, method.analyses(corpus)

    def generate(folder: Path) -> dict[str, Any]:
        completions = evaluation.generate(method, corpus.test, folder)
        hosts.on_leader(lambda: files.write_lines(predictions, completions))
        return {"stories": len(completions)}

    def read_predictions() -> list[Any]:
        completions = files.read_json_lines(predictions)
        given = [story.without_gold().sentences for story in corpus.test]
        if len(completions) != len(given) or not all(
            text in ("", written)
            for texts, completion in zip(given, completions, strict=True)
            for text, written in zip(texts, completion["story"], strict=False)
        ):
            raise UserError(f"{predictions} does not follow {TEST} line by line; restore it")
        return completions

    def score(folder: Path) -> dict[str, Any]:
        completions = read_predictions()
        sections = evaluation.story_sections(method, corpus.test, completions, folder)
        sections |= analyse(folder)

        def conclude() -> dict[str, Any]:
            found = with_judge(sections, corpus.test, completions) if is_judged else sections
            files.write_lines(folder / COUNTS, [found])
            return evaluation.results(found, completions)

        return hosts.on_leader(conclude)

    tokens = costs.generation(method.settings, corpus.test, rules=method.uses_rules)
    load = functools.cache(lambda: method.generation_load(corpus.test))
    share = costs.scoring_share(method.settings, rules=method.uses_rules)
    # The tiny preset downloads nothing.
    is_judged = method.settings.model != "random" or not method.has_backbone
    judging = is_judged * stories_to_judge(len(corpus.test)) * costs.JUDGING / method.weights()
    return [
        Stage(
            "generation",
            generate,
            tokens,
            ignores=("analyses",),
            outputs=(PREDICTIONS,),
            verify=read_predictions,
            dry_load=load,
        ),
        Stage("metrics", score, share * tokens + judging, dry_load=lambda: load().times(share)),
    ]
