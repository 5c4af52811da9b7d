"""Scoring a pair at a blank between its texts."""

import dataclasses
import json
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers
from erec_references import NO_TABLE
from hypothesis import given
from hypothesis import strategies as st

from coins_jax.core import config_files, configs
from coins_jax.core.nn.layers import Dropout
from coins_jax.core.parallel.microbatches import Hardware
from erec_jax.cli import main
from erec_jax.data.questions import read_questions
from erec_jax.data.splits import SAMPLE, build_splits, with_sample
from erec_jax.graph.vectors import Vectors
from erec_jax.inputs.cloze import Cloze
from erec_jax.inputs.corruption import corrupt
from erec_jax.inputs.packing import Packed, Shape
from erec_jax.inputs.sequences import Sequencer
from erec_jax.models import pretrained
from erec_jax.models.heads import Architecture, Chooser, with_scorer
from erec_jax.pipeline.origin import find_origin
from erec_jax.pipeline.workdir import Setup
from erec_jax.settings import Settings

BERT, ROBERTA = "google-bert/bert-base-uncased", "FacebookAI/roberta-base"
SENTENCES = {
    ("Zoë dropped the cup.", "It shattered!"): " Zoë dropped the cup,<mask> it shattered!",
    ("It rained", "Tom fell."): " It rained,<mask> Tom fell.",
    ("He left.", "I cried."): " He left,<mask> I cried.",
}


def origin(**changes):
    values = config_files.read_config("erec", changes)
    settings = with_sample(configs.build(Settings, values))
    return find_origin(
        settings, build_splits(settings), Path("absent"), Hardware.of(settings, None)
    )


@pytest.fixture(scope="module")
def sequencer():
    vocabulary = Cloze(pretrained.find(ROBERTA).vocabulary.tokenizer)
    vectors = Vectors(["drop", "shatter"], np.eye(2, dtype="f"))
    return Sequencer(vocabulary, 512, vectors, "textblob", "first")


@torch.no_grad()
def test_a_new_scorer_is_robertas_own_choice_between_so_and_but():
    found = origin(model=ROBERTA)
    plain = Sequencer(found.vocabulary, 512, None, "textblob", "first")
    sequences = [plain.join(*plain.texts(pair).values()) for pair in SENTENCES]
    architecture = Architecture(Chooser, found.bert)
    model = architecture.bind(architecture.start_from(with_scorer(found.params()), 0))
    inputs = Packed([sequences], Shape(48, 4, 4)).inputs()
    got = jax.jit(lambda model: model.scores(inputs, NO_TABLE, Dropout()))(model)

    tokenizer = transformers.AutoTokenizer.from_pretrained(ROBERTA)
    batch = tokenizer(list(SENTENCES.values()), padding=True, return_tensors="pt")
    logits = transformers.RobertaForMaskedLM.from_pretrained(ROBERTA)(**batch).logits
    words = tokenizer.convert_tokens_to_ids(["Ġso", "Ġbut"])
    so, but = logits[batch.input_ids == tokenizer.mask_token_id][:, words].T
    np.testing.assert_allclose(got[0, :3], so - but, atol=1e-3)


@pytest.mark.parametrize(
    ("changes", "cloze"),
    [
        ({}, True),
        ({"task": "sct"}, False),
        ({"pooling": "cls"}, False),
        ({"model": BERT}, False),
        ({"model": BERT, "pooling": "blank"}, True),
    ],
)
def test_by_default_only_roberta_on_causal_choice_has_a_blank(changes, cloze):
    assert origin(**changes).bert.cloze == cloze


def test_the_tokenizer_alone_makes_the_same_pair(sequencer):
    sequence = sequencer.join(*sequencer.texts(["It rained.", "The road got wet."]).values())
    pair = sequencer.vocabulary.tokenizer.encode("It rained", "the road got wet.")
    assert (pair.ids, pair.type_ids) == (sequence.tokens.tolist(), sequence.segments.tolist())


def test_events_stay_on_their_verbs(sequencer):
    sequence = sequencer.join(*sequencer.texts(next(iter(SENTENCES))).values())
    verbs = sequence.tokens[sequence.events >= 0].tolist()
    assert sequencer.vocabulary.tokenizer.decode(verbs) == " dropped shattered"


TEXTS = st.lists(st.sampled_from(["The", "cup", "dropped", ".", ",", "<mask>"]), min_size=1)


@given(TEXTS, TEXTS, st.integers(6, 30), st.integers(0, 99))
def test_the_blank_survives_cutting_and_masking(sequencer, first, second, length, seed):
    plain, texts = dataclasses.replace(sequencer, vectors=None), ["".join(first), " ".join(second)]
    pair = tuple(plain.texts([text])[text] for text in texts)
    whole, cut = plain.join(*pair), plain.join(*pair, length)
    assert len(cut.tokens) == len(cut.events) == min(length, len(whole.tokens))
    assert np.flatnonzero(cut.tokens == plain.vocabulary.mask).tolist() == [cut.scored_at]
    ((masked,), _) = corrupt([pair, pair], [0], plain, length, np.random.default_rng(seed))
    assert not {cut.scored_at - 1, cut.scored_at} & {*masked.masked_places}


def test_a_run_with_a_blank_predicts_exports_and_is_built_on(tmp_path, capsys):
    def run(*flags, status=0):
        assert main(list(map(str, flags))) == status
        return capsys.readouterr()

    first, tiny = tmp_path / "first", ["train", "--config=erec:tiny", "--config.dtype=float32"]
    tiny += ["--config.method=no_events"]
    run(*tiny, "--config.pooling=blank", f"--workdir={first}")
    predictions = (first / "predictions.jsonl").read_text()
    assert run("predict", f"--model={first}", f"--input={SAMPLE}/copa_test.csv").out == predictions

    export = ["export", f"--model={first}", f"--output={tmp_path}/out"]
    assert "pooling=cls" in run(*export, "--format=huggingface", status=1).err
    run(*export, "--format=stablehlo")
    questions = list(read_questions(f"{SAMPLE}/copa_test.csv", "copa"))
    pair = Setup.read(first).sequencer(None).questions(questions).alternatives[0][0]
    program = jax.export.deserialize(bytearray((tmp_path / "out/scorer.stablehlo").read_bytes()))
    weights = safetensors.numpy.load_file(tmp_path / "out/weights.safetensors")
    want = json.loads(predictions.splitlines()[0])["scores"][0]
    inputs = np.stack([pair[:3], pair[:3]], axis=1)
    inputs[0, 1, pair.scored_at] = 0
    np.testing.assert_allclose(program.call(weights, *inputs), [want, np.nan], atol=1e-4)

    later = [*tiny, f"--config.init_from={first}", f"--workdir={tmp_path}/later"]
    assert "has pooling=blank" in run(*later, "--config.pooling=cls", status=1).err
    run(*later)
    assert (tmp_path / "later/predictions.jsonl").read_text() == predictions
