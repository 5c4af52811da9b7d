import dataclasses
import functools
import json

import jax
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from erec_references import (
    NO_TABLE,
    PLAIN,
    TABLE,
    VOCAB,
    WITH_EVENTS,
    as_torch,
    converted,
    numpy_encoder,
    random_sequence,
    shaken,
    start_from,
    torch_bert,
)
from hypothesis import given, settings
from hypothesis import strategies as st

from coins_jax.core.errors import UserError
from coins_jax.core.nn.layers import Dropout
from erec_jax.graph.vectors import Vectors
from erec_jax.inputs.packing import Packed, Shape
from erec_jax.inputs.sequences import Sequencer
from erec_jax.models import bert, pretrained
from erec_jax.models.heads import Architecture, Chooser, Pretrainer, with_scorer

REFERENCE = torch_bert()
SHAPE = Shape(tokens=48, sequences=12, events=48)
RNG = np.random.default_rng(0)
SEQUENCES = [random_sequence(RNG, length) for length in (9, 20, 5)]


@functools.partial(jax.jit, static_argnums=0)
def outputs(architecture, params, inputs, table):
    model = architecture.bind(params)
    everywhere = np.indices(inputs.tokens.shape)[1]
    states = model.encoder(inputs, table, everywhere, Dropout())
    return states, model.word_logits(states), model.next_sentence(model.encoder.pool(states))


def unpacked(architecture, params, sequences, table, shape=SHAPE):
    """The states, word logits and next-sentence logits of each sequence, all run in one row."""
    packed = Packed([sequences], shape)
    found = outputs(architecture, params, packed.inputs(), table)
    spans = [slice(at, at + len(s.tokens)) for at, s in zip(packed.starts, sequences, strict=True)]
    return [[np.asarray(array)[0, span] for array in found] for span in spans]


@torch.no_grad()
def assert_matches(reference, sequences, found, atol):
    for sequence, (states, words, follows) in zip(sequences, found, strict=True):
        want = reference(**as_torch(sequence), output_hidden_states=True)
        np.testing.assert_allclose(states, want.hidden_states[-1][0], atol=atol)
        np.testing.assert_allclose(words, want.prediction_logits[0], atol=5 * atol)
        np.testing.assert_allclose(follows[0], want.seq_relationship_logits[0], atol=atol)


@pytest.fixture(scope="module")
def trained():
    architecture, params = start_from(REFERENCE, Pretrainer, WITH_EVENTS)
    return architecture, shaken(params)


def test_gelu_is_exact():
    assert float(bert.gelu(1.0)) == pytest.approx(0.841345, abs=1e-6)


@pytest.mark.parametrize(("config", "table"), [(PLAIN, NO_TABLE), (WITH_EVENTS, TABLE)])
def test_a_new_model_is_pytorchs_bert_whatever_the_events(config, table):
    sequences = [s._replace(events=s.events.clip(max=len(table) - 2)) for s in SEQUENCES]
    found = unpacked(*start_from(REFERENCE, Pretrainer, config), sequences, table)
    assert_matches(REFERENCE, sequences, found, atol=1e-5)


def test_real_weights_match_pytorch_heads_included():
    name = "google-bert/bert-base-uncased"
    found, tokenizer = pretrained.find(name), transformers.AutoTokenizer.from_pretrained(name)
    sequencer = Sequencer(found.vocabulary, 512, None, "textblob", "first")
    pairs = [
        ("She had dropped the cup.", "It shattered."),
        ("Zoë's café shut!", "We left, 3.50 up."),
    ]
    sequences = [sequencer.join(*sequencer.texts(pair).values()) for pair in pairs]
    for pair, sequence in zip(pairs, sequences, strict=True):
        assert sequence.tokens.tolist() == tokenizer(*pair)["input_ids"]
        assert sequence.segments.tolist() == tokenizer(*pair)["token_type_ids"]
    got = unpacked(Architecture(Pretrainer, found.config), found.params(), sequences, NO_TABLE)
    assert_matches(transformers.BertForPreTraining.from_pretrained(name), sequences, got, atol=1e-4)


@torch.no_grad()
def test_real_roberta_matches_pytorch_from_text_to_masked_words():
    name, pair = "FacebookAI/roberta-base", ("Zoë had dropped the cup.", "It shattered!")
    found, vectors = pretrained.find(name), Vectors(["drop", "shatter"], np.eye(2, dtype="f"))
    sequencer = Sequencer(found.vocabulary, found.config.window, vectors, "textblob", "first")
    sequence = sequencer.join(*sequencer.texts(pair).values())
    assert (
        sequence.tokens.tolist()
        == transformers.AutoTokenizer.from_pretrained(name)(*pair).input_ids
    )
    verbs = sequence.tokens[sequence.events >= 0].tolist()
    assert found.vocabulary.tokenizer.decode(verbs) == " dropped shattered"
    assert len(sequencer.join(*sequencer.texts(pair).values(), length=8).tokens) == 8

    architecture = Architecture(Pretrainer, found.config)
    plain = sequence._replace(events=sequence.events.clip(max=-1))
    params = architecture.start_from(found.params(), 0)
    ((states, words, _),) = unpacked(architecture, params, [plain], NO_TABLE)
    reference = transformers.RobertaForMaskedLM.from_pretrained(name)
    want = reference(**as_torch(sequence), output_hidden_states=True)
    np.testing.assert_allclose(states, want.hidden_states[-1][0], atol=1e-4)
    np.testing.assert_allclose(words, want.logits[0], atol=1e-3)


@torch.no_grad()
def test_a_roberta_goes_back_to_pytorch():
    config = dataclasses.replace(PLAIN, family="roberta", segments=1)
    architecture = Architecture(Chooser, config)
    params, sequence = shaken(architecture.start_from({}, 0)), SEQUENCES[0]
    sequence = sequence._replace(
        segments=0 * sequence.segments, events=sequence.events.clip(max=-1)
    )
    published = transformers.AutoConfig.for_model(**pretrained.published_config(config))
    model = transformers.AutoModelForMultipleChoice.from_config(published).eval()
    tensors = pretrained.to_tensors(params, config)
    model.load_state_dict({name: torch.tensor(tensor) for name, tensor in tensors.items()})
    got = architecture.bind(params).scores(
        Packed([[sequence]], SHAPE).inputs(), NO_TABLE, Dropout()
    )
    want = model(as_torch(sequence)["input_ids"][None]).logits
    assert got[0, 0] == pytest.approx(want.item(), abs=1e-5)


@torch.no_grad()
def test_a_kept_head_scores_as_pytorchs_next_sentence_head():
    architecture = Architecture(Chooser, WITH_EVENTS)
    params = architecture.start_from(with_scorer(converted(REFERENCE.state_dict())), seed=0)
    got = architecture.bind(params).scores(Packed([SEQUENCES], SHAPE).inputs(), TABLE, Dropout())
    logits = [REFERENCE(**as_torch(each)).seq_relationship_logits[0] for each in SEQUENCES]
    np.testing.assert_allclose(got[0, :3], [yes - no for yes, no in logits], atol=1e-5)


@settings(max_examples=15)
@given(st.lists(st.integers(3, 12), min_size=1, max_size=4), st.sampled_from([0, 0.3, 1]))
def test_the_k_encoder_matches_numpy(trained, lengths, event_share):
    _, params = trained
    rng = np.random.default_rng(lengths)
    sequences = [random_sequence(rng, length, event_share) for length in lengths]
    for sequence, found in zip(sequences, unpacked(*trained, sequences, TABLE), strict=True):
        np.testing.assert_allclose(found[0], numpy_encoder(params["encoder"], sequence), atol=3e-5)


def test_layers_are_five_of_text_one_of_fusion_and_six_aggregators():
    config = dataclasses.replace(WITH_EVENTS, layers=12)
    layers = Architecture(Pretrainer, config).shapes["encoder"]["layers"]
    parts = [set(layers[n].get("fusion", ())) - {"bias", "norm", "link_weights"} for n in range(12)]
    aggregator = {"attention", "kernel", "out"}
    assert parts == [set()] * 5 + [{"kernel", "out"}] + [aggregator] * 5 + [aggregator - {"out"}]


def test_events_count_once_trained_but_masked_slots_never_do(trained):
    inputs = Packed([SEQUENCES], SHAPE).inputs()
    before = outputs(*trained, inputs, TABLE)[0]
    junk = inputs._replace(event_ids=np.where(inputs.event_live, inputs.event_ids, 3))
    real = inputs.sequence > 0
    np.testing.assert_array_equal(outputs(*trained, junk, TABLE)[0][real], before[real])

    other = inputs.event_ids.copy()
    other[0, 1] = other[0, 1] % 7 + 1
    changes = abs(outputs(*trained, inputs._replace(event_ids=other), TABLE)[0] - before).max(2)
    assert changes[inputs.sequence == 1].min() > 1e-5
    assert changes[inputs.sequence > 1].max() == 0


def test_bfloat16_stays_close(trained):
    architecture, params = trained
    narrow = Architecture(Pretrainer, dataclasses.replace(WITH_EVENTS, dtype="bfloat16"))
    want, got = (unpacked(a, params, SEQUENCES, TABLE)[0][0] for a in (architecture, narrow))
    assert 0 < abs(got - want).max() < 0.1


def save(model, folder, **tokenizer_options):
    model.save_pretrained(folder)
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "cup", "Cup"]
    (folder / "vocab.txt").write_text("\n".join(pieces))
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_options))
    return str(folder)


def test_a_folder_with_a_cased_vocab_txt_and_no_heads_loads(tmp_path):
    reference = torch_bert(transformers.BertModel).to(torch.bfloat16)
    found = pretrained.find(save(reference, tmp_path, do_lower_case=False))
    assert found.config == dataclasses.replace(PLAIN, dropout=0.1)
    assert found.vocabulary.encode(["Cup cup [SEP]"])[0].ids == [6, 5, 1, 1, 1]
    assert found.params().keys() == {"encoder"}
    np.testing.assert_array_equal(
        found.params()["encoder"]["pooler"]["kernel"],
        reference.pooler.dense.weight.T.float().detach(),
    )


def test_other_models_and_incomplete_weights_are_refused(tmp_path):
    with pytest.raises(UserError, match="hidden_act=relu"):
        pretrained.find(save(torch_bert(hidden_act="relu"), tmp_path))
    transformers.ElectraConfig().save_pretrained(tmp_path)
    with pytest.raises(UserError, match=r"model_type=electra, .* type bert, roberta$"):
        pretrained.find(str(tmp_path))
    save(REFERENCE, tmp_path)
    tensors = {"bert.embeddings.word_embeddings.weight": torch.zeros(VOCAB, 16)}
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=r"lack embeddings\.position_embeddings"):
        pretrained.find(str(tmp_path)).params()
