"""EREC's training and answers, beside plain BERT with the same heads in Hugging Face PyTorch."""

import copy
import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
import peers
import torch
import transformers
from contest import STEPS, TRIAL, Contest, Runner, in_rounds, steps_of
from etils import epath
from inputs import DEVICE, Inputs, at_least, seeded_params

from coins_jax.core import config_files, configs
from coins_jax.core.nn.work import Work
from coins_jax.core.parallel.microbatches import Hardware
from coins_jax.core.training.batching import batch_indices, windows
from erec_jax.data.questions import read_questions
from erec_jax.data.splits import SAMPLE, build_splits
from erec_jax.inputs.corruption import corrupt
from erec_jax.inputs.sequences import Joined
from erec_jax.methods import Erec
from erec_jax.models import pretrained
from erec_jax.models.bert import BertConfig
from erec_jax.models.heads import Architecture, Chooser, with_scorer
from erec_jax.objectives.training import MODEL
from erec_jax.pipeline import evaluation
from erec_jax.pipeline.corpus_stages import Corpus
from erec_jax.pipeline.model_stages import ModelStages
from erec_jax.pipeline.origin import find_origin
from erec_jax.pipeline.prediction import Predictor, open_store
from erec_jax.pipeline.workdir import Setup
from erec_jax.settings import Settings

QUESTIONS = 500


def _stages(inputs: Inputs) -> tuple[ModelStages, Corpus]:
    """BERT's run on COPA and e-CARE. Its event vectors are zero, which takes no less work."""
    values = config_files.read_config("erec:bert") | {
        "data.train": inputs.path("copa/copa-dev.xml", SAMPLE / "copa_train.csv"),
        "data.pairs": inputs.path("ecare/train.jsonl", SAMPLE / "pairs.csv"),
        "data.max_pairs": 2000,
        "dtype": inputs.dtype,
    }
    if not inputs.data:
        values |= {f"data.{name}": str(SAMPLE / f"copa_{name}.csv") for name in ("dev", "test")}
        values["model"] = "random"
    settings = configs.build(Settings, values)
    workdir, splits = epath.Path(inputs.scratch), build_splits(settings)
    corpus, hardware = Corpus(settings, workdir, splits, Erec()), Hardware.of(settings)
    origin = find_origin(settings, splits, workdir, hardware)
    bert = dataclasses.replace(origin.bert if inputs.data else BertConfig(30_522), links=True)
    setup = Setup.of(dataclasses.asdict(settings), bert, origin.vocabulary)
    if not inputs.data:
        origin = origin._replace(params=lambda: seeded_params(_plain_bert(setup)))
    encoding, store = (
        setup.encoding(corpus.stand_in(), hardware.mesh),
        open_store(workdir, hardware),
    )
    return ModelStages(settings, setup, store, splits, origin, lambda: encoding), corpus


def _peer(inputs: Inputs, job: ModelStages, kind: Any) -> torch.nn.Module:
    if inputs.data:
        return kind.from_pretrained(job.settings.model).to(DEVICE)
    return kind(transformers.BertConfig(**pretrained.published_config(job.setup.bert))).to(DEVICE)


def _encode(bert: torch.nn.Module, sequences: Sequence[Joined]) -> Any:
    tokens = peers.padded([each.tokens for each in sequences])
    segments = peers.padded([each.segments for each in sequences]).clamp(min=0)
    return bert(tokens.clamp(min=0), attention_mask=(tokens >= 0).long(), token_type_ids=segments)


def train_erec(inputs: Inputs) -> Contest:
    """A step is one of stage 2 and one of stage 3."""
    job, corpus = _stages(inputs)
    settings, sequencer = job.settings, job.encode().sequencer
    prepared = job.pretraining(corpus.sample), job.fine_tuning()
    states = [
        each.trainer.start({MODEL: each.architecture.start_from(job.origin.params(), 0)})
        for each in prepared
    ]

    def ours(number: int) -> list[jax.Array]:
        losses = [None, None]
        for at, each in enumerate(prepared):
            states[at], losses[at] = each.trainer.advance(states[at], number)
        return [loss[MODEL] for loss in losses]

    texts = sequencer.texts(text for pair in corpus.sample.pairs for text in pair)
    pairs = [(texts[first], texts[second]) for first, second in corpus.sample.pairs]
    alternatives = sequencer.questions(job.splits.train).alternatives
    questions = [(a, q.answer) for a, q in zip(alternatives, job.splits.train, strict=True)]

    def batches(number: int) -> tuple[list[Any], list[Any]]:
        """The examples of our steps, shortest first."""
        stage = settings.pretraining
        chosen = batch_indices(len(pairs), stage.batch_size, 0, number)
        rng = np.random.default_rng([0, number, 1])
        corrupted = corrupt(pairs, chosen, sequencer, stage.length, rng)[0]
        asked = [
            questions[at]
            for at in batch_indices(len(questions), settings.copa.batch_size, 0, number)
        ]
        return (
            sorted(corrupted, key=lambda each: len(each.sequence.tokens)),
            sorted(asked, key=lambda each: max(len(pair.tokens) for pair in each[0])),
        )

    def settings_of_peer() -> Mapping[str, Runner]:
        kinds = transformers.BertForPreTraining, transformers.BertForMultipleChoice
        models = two, three = [_peer(inputs, job, kind).train() for kind in kinds]
        bodies = [peers.compiled(model.bert) for model in models]
        optimizers = [torch.optim.AdamW(model.parameters(), 1e-5, fused=True) for model in models]
        summed = functools.partial(torch.nn.functional.cross_entropy, reduction="sum")

        def stage_two(part: Sequence[Any], batch: Sequence[Any]) -> torch.Tensor:
            output = _encode(bodies[0], [each.sequence for each in part])
            rows = np.repeat(np.arange(len(part)), [len(each.masked_places) for each in part])
            places = np.hstack([each.masked_places for each in part])
            at_masks = output.last_hidden_state[peers.on_device(rows), peers.on_device(places)]
            words = peers.padded([np.hstack([each.masked_tokens for each in part])])[0]
            swapped = peers.padded([np.array([each.is_swapped for each in part])])[0]
            masked = sum(len(each.masked_places) for each in batch)
            loss = summed(two.cls.predictions(at_masks), words) / masked
            return loss + summed(two.cls.seq_relationship(output.pooler_output), swapped) / len(
                batch
            )

        def stage_three(part: Sequence[Any], batch: Sequence[Any]) -> torch.Tensor:
            ordered = [choices[answer ^ wrong] for choices, answer in part for wrong in (0, 1)]
            pooled = _encode(bodies[1], ordered).pooler_output
            right, wrong = three.classifier(three.dropout(pooled)).view(-1, 2).T
            return (settings.copa.margin + wrong - right).relu().sum() / len(batch)

        def peer(dtype: torch.dtype, parts: int, number: int) -> list[torch.Tensor]:
            totals = [0, 0]
            for at, (loss_of, batch) in enumerate(
                zip((stage_two, stage_three), batches(number), strict=True)
            ):
                for part in windows(batch, -(-len(batch) // parts)):
                    with peers.precision(dtype):
                        loss = loss_of(part, batch)
                    loss.backward()
                    totals[at] += loss.detach()
                torch.nn.utils.clip_grad_norm_(models[at].parameters(), 1, foreach=True)
                optimizers[at].step()
                optimizers[at].zero_grad()
            return totals

        return {
            f"{dtype}, a batch in {parts} part(s)": in_rounds(functools.partial(peer, dtype, parts))
            for dtype, parts in itertools.product(
                peers.dtypes(), (1,) if DEVICE == "cuda" else (1, 2, 4)
            )
        }

    def flops(number: int) -> float:
        works = (e.trainer.task.batch(n)[MODEL].work for e in prepared for n in steps_of(number))
        return sum(work.training_flops(_plain_bert(job.setup)) for work in works)

    def compare(mine: list[float], theirs: list[float]) -> str:
        return f"stage 3's first loss {mine[1]:.2f} against {theirs[1]:.2f}"

    work = STEPS * (settings.pretraining.batch_size + settings.copa.batch_size)
    return Contest(
        "examples/s", work, in_rounds(ours), settings_of_peer, compare, flops, trains=True
    )


def _plain_bert(setup: Setup) -> Any:
    """The shapes that count: those that the peer has too."""
    return Architecture(Chooser, setup.bert).shapes


def predict_erec(inputs: Inputs) -> Contest:
    job, _ = _stages(inputs)
    setup, path = job.setup, inputs.path("copa/copa-test.xml", SAMPLE / "copa_test.csv")
    # A new head is zero, with which any two encoders would agree. This is the next-sentence one.
    start = with_scorer(job.origin.params())
    params = Architecture(Chooser, job.encode().config).start_from(start, 0)
    predictor = Predictor(setup, job.encode(), jax.device_put(params), job.store.hardware)

    def questions(number: int) -> list[Any]:
        is_short = number == TRIAL and DEVICE == "cpu"
        return at_least(QUESTIONS // 5 if is_short else QUESTIONS, read_questions(path, "copa"))

    def ours(number: int) -> list[int]:
        return [each["choice"] - 1 for each in evaluation.predict(predictor, questions(number))]

    plain, reference = setup.sequencer(None), list[int]()

    def pairs(number: int) -> list[Joined]:
        return list(itertools.chain(*plain.questions(questions(number)).alternatives))

    def settings() -> Mapping[str, Runner]:
        exact = _peer(inputs, job, transformers.BertForMultipleChoice).eval()
        plain_params = Architecture(Chooser, setup.bert).start_from(params, 0)
        tensors = pretrained.to_tensors(jax.device_get(plain_params), setup.bert)
        exact.load_state_dict({name: torch.tensor(array) for name, array in tensors.items()})

        @torch.inference_mode()
        def peer(model: torch.nn.Module, size: int, number: int) -> list[int]:
            found = pairs(number)
            scores = np.zeros(len(found))
            for batch in windows(np.argsort([len(each.tokens) for each in found]), size):
                pooled = _encode(model.bert, [found[at] for at in batch]).pooler_output
                scores[batch] = model.classifier(pooled)[:, 0].float().cpu().numpy()
            return scores.reshape(-1, 2).argmax(1).tolist()

        models = {dtype: copy.deepcopy(exact).to(dtype) for dtype in peers.dtypes()}
        if setup.bert.int8:
            # As ours, it has a scale for each output and leaves the head alone.
            layers = {"bert.encoder": torch.ao.quantization.per_channel_dynamic_qconfig}
            models[torch.qint8] = torch.ao.quantization.quantize_dynamic(exact, layers)
        reference.extend(peer(exact, 64, 1))
        return {
            f"{dtype}, batches of {size}": functools.partial(peer, model, size)
            for (dtype, model), size in itertools.product(models.items(), (32, 64, 256, 1024))
        }

    def compare(mine: list[int], theirs: list[int]) -> str:
        same = (np.equal(side, reference).sum() for side in (mine, theirs))
        return "{} against {} of {} choices as in PyTorch's float32".format(*same, QUESTIONS)

    def flops(number: int) -> float:
        return Work(sum(len(each.tokens) for each in pairs(number))).forward_flops(
            _plain_bert(setup)
        )

    return Contest("questions/s", QUESTIONS, ours, settings, compare, flops, int8=setup.bert.int8)
