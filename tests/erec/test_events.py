import importlib.util

import numpy as np
import pytest
from erec_quality import verb_f1
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import BertWordPieceTokenizer, Tokenizer

from coins_jax.core.errors import UserError
from coins_jax.core.text.words import _parser
from erec_jax.data import events
from erec_jax.data.events import find_events
from erec_jax.data.records import Question
from erec_jax.graph.vectors import Vectors
from erec_jax.inputs.sequences import Sequencer, Text
from erec_jax.inputs.vocabulary import SPECIAL, Vocabulary

PIECES = [*SPECIAL, "the", "cup", "it", "sh", "##att", "##ered", "dropped", "rain", ".", "cafe"]
VOCABULARY = Vocabulary(
    Tokenizer.from_str(BertWordPieceTokenizer({p: n for n, p in enumerate(PIECES)}).to_str())
)
needs_spacy = pytest.mark.skipif(
    not importlib.util.find_spec(events.SPACY_MODEL), reason="spaCy's model is not installed"
)
TAGGERS = ["textblob", pytest.param("spacy", marks=needs_spacy)]


def sequencer(names=("drop", "shatter"), alignment="first", window=64):
    return Sequencer(VOCABULARY, window, Vectors(names, np.eye(len(names))), "textblob", alignment)


@pytest.mark.parametrize("tagger", TAGGERS)
@pytest.mark.parametrize(
    ("text", "want"),
    [
        ("She had dropped the cup. It shattered.", {"dropped": "drop", "shattered": "shatter"}),
        ("Zoë didn\u2019t  eat, so they can't walk.", {"eat": "eat", "walk": "walk"}),
        ("He's been in the building.", {}),
        ("", {}),
    ],
)
def test_events_are_verbs_other_than_auxiliaries(text, want, tagger):
    (found,) = find_events([text], tagger)
    assert {text[start:end]: lemma for lemma, start, end in found} == want


@given(
    st.lists(st.text(max_size=8) | st.sampled_from(["they", "ran", "İİİ", "xing"])).map(" ".join)
)
def test_any_text_gives_spans_of_whole_words_in_order(text):
    (found,) = find_events([text], "textblob")
    edges = [edge for event in found for edge in event[1:]]
    assert edges == sorted(edges)
    assert all(lemma and len(text[start:end].split()) == 1 for lemma, start, end in found)


@pytest.mark.parametrize(
    ("tagger", "least"), [("textblob", 0.85), pytest.param("spacy", 0.92, marks=needs_spacy)]
)
def test_verb_f1_on_a_treebank(real_data, tagger, least):
    assert verb_f1(real_data, tagger) >= least


@given(st.lists(st.sampled_from(["She", "walks", "Zorb", "zorbed", "3.5", "n't", "Drop", "."])))
def test_the_tagger_alone_tags_as_textblob_does(words):
    from textblob.en import parser

    assert _parser().find_tags(words) == parser.find_tags(words)


def test_words_are_events_unless_they_are_names_or_only_grammar():
    (found,) = find_events(["The roads were wet, so Ann had dropped 3 cups."], "words")
    assert [event.lemma for event in found] == ["road", "wet", "drop", "cup"]


def test_a_missing_spacy_model_is_told_how_to_install(monkeypatch):
    monkeypatch.setattr(events, "SPACY_MODEL", "no_such_model")
    with pytest.raises(UserError, match="spacy download no_such_model"):
        events.load_tagger.__wrapped__("spacy")


@pytest.mark.parametrize(("alignment", "pieces"), [("first", [3]), ("all", [3, 4, 5])])
def test_an_event_lies_on_the_first_piece_of_its_verb(alignment, pieces):
    aligner = sequencer(alignment=alignment)
    joined = aligner.join(*aligner.texts(["The  café shattered.", "The rain."]).values())
    tokens = " ".join(PIECES[token] for token in joined.tokens)
    assert tokens == "[CLS] the cafe sh ##att ##ered . [SEP] the rain . [SEP]"
    assert joined.segments.tolist() == [0] * 8 + [1] * 4
    assert joined.events.tolist() == [1 if at in pieces else -1 for at in range(12)]


@pytest.mark.parametrize(
    ("names", "row"),
    [(["drop_obj", "drop_subj"], 1), (["drop", "Drop"], 0), (["x", "DROP"], 1), (["dropped"], -1)],
)
def test_a_lemma_finds_its_node_or_is_no_event(names, row):
    (text,) = sequencer(names).texts(["It dropped."]).values()
    assert text.events.tolist() == [-1, row, -1]
    assert [verb.lemma for verb in text.verbs] == ["drop"]


@given(st.integers(0, 30), st.integers(0, 30), st.integers(5, 50))
def test_the_longer_side_is_cut_with_its_events(a, b, length):
    first, second = list(range(100, 100 + a)), list(range(200, 200 + b))
    joined = sequencer().join(*(Text(*np.array([s, s], int)) for s in (first, second)), length)
    while len(first) + len(second) + 3 > length:
        (first if len(first) > len(second) else second).pop()
    assert joined.tokens.tolist() == [2, *first, 3, *second, 3]
    assert joined.events.tolist() == [-1, *first, -1, *second, -1]


def test_the_cause_comes_first_and_long_questions_are_cut_only_when_asked():
    effect = Question("", ("It dropped.",), ("Rain.", "Cup."), "effect", 0, "q.csv:2")
    cause = Question("", ("Rain.",), ("It dropped.", "Cup."), "cause", 0)
    encoded = sequencer().questions([effect, cause])
    np.testing.assert_equal(encoded.alternatives[0][0], encoded.alternatives[1][0])
    assert encoded.pairs_cut == 0
    assert sequencer().questions([effect, cause], length=7).pairs_cut == 3
    with pytest.raises(UserError, match=r"q\.csv:2: .* 8 word pieces, and the model reads 7"):
        sequencer(window=7).questions([effect])
