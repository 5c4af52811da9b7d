"""The whole of `train`: read and check everything, then run the stages that are not yet done."""

import collections
import dataclasses
import logging
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from jaxtyping import PyTree

import coins_jax.core
from coins_jax.core import configs, files, stages
from coins_jax.core.errors import UserError
from coins_jax.core.mesh import make_mesh
from coins_jax.core.pipeline import Pipeline
from coins_jax.core.runtime import resolve_dtype
from coins_jax.core.stages import HISTORY, PREDICTIONS, TEST, TOKENIZER, Stage
from coins_jax.core.trainer import Hardware, Task, Trainer
from erec_jax import evaluation, pretrained
from erec_jax.bert import BertConfig
from erec_jax.choice import Chooser, choice_task
from erec_jax.corpus import Corpus, read_tagged, write_vectors
from erec_jax.data.questions import question_to_json
from erec_jax.data.splits import Splits, build_splits, with_sample
from erec_jax.graph.vectors import read_vectors
from erec_jax.pretraining import Pretrainer, pretraining_task
from erec_jax.run import EMBEDDINGS, FINE_TUNING, PRETRAINING, VECTORS, Kind, Run, digests
from erec_jax.sequences import MARKERS, Sequencer, Text, count_cut
from erec_jax.settings import INPUTS, Settings
from erec_jax.training import MODEL, Architecture, Labelled
from erec_jax.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

# For the time estimate: a backward pass costs two forward ones.
TRAINING_COST, USUAL_PAIR_TOKENS = 3, 22


class _Origin(NamedTuple):
    """The model that a run starts from, and what identifies it."""

    bert: BertConfig
    vocabulary: Vocabulary
    params: Callable[[], PyTree]
    hash: str


def train(
    settings: Settings, workdir: Path, *, redo: str | None = None, reuse: bool = False
) -> dict[str, Any]:
    """Runs or continues the pipeline in `workdir`, and returns what it writes to results.json."""
    settings = with_sample(settings)
    splits = build_splits(settings)
    earlier = _earlier_run(settings, splits) if settings.init_from else None
    corpus = None if earlier or settings.method == "bert" else Corpus(settings, workdir, splits)
    origin = _origin(settings, splits, earlier)
    values = dataclasses.asdict(settings)
    bert = dataclasses.replace(origin.bert, dropout=settings.dropout)
    hardware = Hardware(
        make_mesh(settings.mesh), settings.rows_per_device, settings.checkpoint_minutes
    )
    run = Run(workdir, Kind.of(values), bert, origin.vocabulary, hardware)
    job, tokens = _Job(settings, run, splits, origin), _measure(settings, run, splits)

    pipeline = corpus.stages() if corpus else []
    if corpus:
        pairs, stage = corpus.pair_count(), settings.pretraining
        probes = 1 + pairs // (stage.batch_size * stage.probe_every)
        cost = stage.epochs * (TRAINING_COST * pairs * USUAL_PAIR_TOKENS + probes * tokens["dev"])
        pipeline.append(Stage(PRETRAINING, job.pretrain, cost))
    elif earlier and settings.method == "erec":
        vectors = read_vectors(earlier.workdir / VECTORS)
        pipeline.append(Stage(EMBEDDINGS, lambda _: write_vectors(workdir, vectors)))
    cost = settings.fine_tuning.epochs * (TRAINING_COST * tokens["train"] + tokens["dev"])
    pipeline += [
        Stage(FINE_TUNING, job.fine_tune, cost),
        Stage("evaluation", job.evaluate, tokens["test"]),
    ]

    inputs = splits.report["inputs"] | (corpus.hashes() if corpus else {})
    content = {f"content of data.{name}": value for name, value in inputs.items()}
    content[f"content of {'init_from' if earlier else 'model'}"] = origin.hash
    history = {
        "trained": sorted(digests(key for question in splits.train for key in question.keys)),
        "held_out": sorted(digests(splits.held_out)),
    }
    return Pipeline(
        stages=pipeline,
        config={
            "system": "erec",
            "settings": values,
            "architecture": dataclasses.asdict(bert),
            "identity": configs.identity(settings, INPUTS) | content,
        },
        texts={
            TOKENIZER: run.vocabulary.tokenizer.to_str,
            HISTORY: lambda: files.to_line(history),
            TEST: lambda: "".join(files.to_line(question_to_json(q)) for q in splits.test),
        },
        run={key: values[key] for key in ("method", "task", "seed", "upstream_seed", "tagger")}
        | {"dtype": resolve_dtype(settings.dtype)},
        data=splits.report | {"inputs": inputs},
        packages=[Path(__file__).parent, Path(coins_jax.core.__file__).parent],
        weights=bert.layers * bert.width * (4 * bert.width + 2 * bert.inner_width),
    ).execute(workdir, redo=redo, reuse=reuse)


def _measure(settings: Settings, run: Run, splits: Splits) -> dict[str, int]:
    """The tokens of each split. Refuses lengths and questions that the model cannot read."""
    window, length = run.bert.window, settings.fine_tuning.length
    for key, value in (("pretraining", settings.pretraining.length), (settings.task, length)):
        if value and not MARKERS + 2 <= value <= window:
            raise UserError(f"{key}.length={value} is not allowed; give {MARKERS + 2} to {window}")
    plain = Sequencer(run.vocabulary, window, None, settings.tagger, settings.alignment)
    encoded = {
        "train": plain.questions(splits.train, length),
        "dev": plain.questions(splits.dev),
        "test": plain.questions(splits.test),
    }
    return {
        name: sum(len(each.tokens) for question in found.alternatives for each in question)
        for name, found in encoded.items()
    }


def _earlier_run(settings: Settings, splits: Splits) -> Run:
    workdir = Path(settings.init_from).expanduser()
    stored = stages.read_run_config(workdir, "erec")["settings"]
    if stored["method"] == "bert" or stored["init_from"]:
        raise UserError(f"init_from={workdir} did not run stage 2; name a workdir that did")
    for key in ("method", "tagger", "alignment", "upstream_seed"):
        if stored[key] != getattr(settings, key):
            raise UserError(f"init_from={workdir} has {key}={stored[key]}; set the same here")
    earlier = Run.open(workdir, PRETRAINING)
    if not digests(splits.held_out) <= earlier.history("held_out"):
        trained = {pair.key for pair in read_tagged(workdir)[0]}
        for question in splits.dev + splits.test:
            if any(pair.key in trained for pair in question.revealing_pairs()):
                raise UserError(
                    f"{question.where}: init_from trained on a pair of this dev or test question; "
                    "remove the question, or train without init_from"
                )
        if settings.method == "erec":
            logger.warning("The graph of init_from was built without leaving out these questions.")
    return earlier


def _origin(settings: Settings, splits: Splits, earlier: Run | None) -> _Origin:
    if earlier:
        identity = stages.read_run_config(earlier.workdir, "erec")["identity"]
        summary = stages.read_record(earlier.workdir, PRETRAINING)["summary"]
        digest = files.hash_texts([repr(identity), repr(summary)])
        return _Origin(earlier.bert, earlier.vocabulary, lambda: _encoder(earlier), digest)
    if settings.model == "random":
        vocabulary = Vocabulary.learn(
            (t for q in splits.train for t in (q.premise, *q.choices)), 1000
        )
        bert = BertConfig(vocabulary.size, layers=2, width=32, heads=2, inner_width=64)
        return _Origin(bert, vocabulary, dict, "random")
    found = pretrained.find(settings.model)
    return _Origin(found.config, found.vocabulary, found.params, files.hash_files(found.files))


def _encoder(run: Run) -> PyTree:
    """The encoder that did best in the run's stage 2."""
    return run.trained(
        PRETRAINING, {"encoder": Architecture(Pretrainer, run.config).shapes["encoder"]}
    )


@dataclasses.dataclass(frozen=True)
class _Job:
    """The stages that run BERT."""

    settings: Settings
    run: Run
    splits: Splits
    origin: _Origin

    def pretrain(self, folder: Path) -> dict[str, Any]:
        run, training, seed = self.run, self.settings.pretraining, self.settings.upstream_seed
        pairs, verbs = read_tagged(run.workdir)
        texts = run.sequencer.texts([text for pair in pairs for text in pair], verbs)
        encoded = [(texts[first], texts[second]) for first, second in pairs]
        report = self._report("stage 2 pairs", texts.values(), count_cut(encoded, training.length))
        task = pretraining_task(
            run.config, run.table, training, run.sequencer, encoded, self._dev(), seed
        )
        return report | self._train(
            folder, task, Architecture(Pretrainer, run.config), self.origin.params
        )

    def fine_tune(self, folder: Path) -> dict[str, Any]:
        run, settings, questions = self.run, self.settings, self.splits.train
        encoded = run.sequencer.questions(questions, settings.fine_tuning.length)
        report = self._report("training questions", encoded.texts.values(), encoded.pairs_cut)
        train = Labelled(encoded.alternatives, [question.answer for question in questions])
        task = choice_task(
            run.config, run.table, settings.fine_tuning, train, self._dev(), settings.seed
        )
        has_stage_two = settings.method != "bert" and not settings.init_from
        start = (lambda: _encoder(run)) if has_stage_two else self.origin.params
        return report | self._train(folder, task, Architecture(Chooser, run.config), start)

    def evaluate(self, folder: Path) -> dict[str, Any]:
        questions = self.splits.test
        predictions = list(evaluation.predict(self.run, questions, len(questions)))
        files.write_lines(self.run.workdir / PREDICTIONS, predictions)
        return evaluation.evaluate(self.run, questions, predictions)

    def _dev(self) -> Labelled:
        questions = self.splits.dev
        encoded = self.run.sequencer.questions(questions)
        return Labelled(encoded.alternatives, [question.answer for question in questions])

    def _report(self, what: str, texts: Iterable[Text], cut: int) -> dict[str, Any]:
        if cut:
            logger.info("%s: %s pair(s) cut to the length that is set", what, f"{cut:,}")
        if self.settings.method != "erec":
            return {"pairs_cut": cut}
        found = (self.run.sequencer.in_graph(verb.lemma) for text in texts for verb in text.verbs)
        return {"pairs_cut": cut, "coverage": evaluation.coverage(what, collections.Counter(found))}

    def _train(
        self, folder: Path, task: Task, architecture: Architecture, start: Callable[[], PyTree]
    ) -> dict[str, Any]:
        def initial() -> dict[str, PyTree]:
            return {MODEL: architecture.start_from(start(), task.seed)}

        summary = Trainer(task, {MODEL: architecture.shapes}, self.run.hardware).train(
            initial, folder
        )
        accuracy = round(100 * (1 - summary.pop("dev_error")), 6)
        return summary | {"dev_accuracy": accuracy}
