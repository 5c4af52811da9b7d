import io
import json
import statistics
import types

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rouge_score.rouge_scorer import RougeScorer
from sacrebleu.metrics import BLEU

from coins_jax.core.errors import UserError
from coins_jax.data.records import Story
from coins_jax.evaluation.metrics import score, tokenize
from coins_jax.evaluation.scoring import score_files
from coins_jax.evaluation.sections import text_section

TEXTS = st.lists(st.sampled_from(["a", "b", "c", "A", "."]), max_size=8).map(" ".join)
PAIRS = st.lists(st.tuples(TEXTS, TEXTS), min_size=1, max_size=5)

GOLD = ["Bo came. Cy left.", "Bo hid. Cy sang."]
WRITTEN = ["", "Bo hid. Di sang."]
NSC = [f"Ann baked. It rose. [MASK] All ate.\t{gold}" for gold in GOLD]
PROSE = [f"Ann baked. It rose. {gold} All ate." for gold in GOLD]


@pytest.fixture
def score_lines(tmp_path):
    def score_lines(hypotheses, references):
        (tmp_path / "h").write_text("".join(f"{line}\n" for line in hypotheses))
        (tmp_path / "r").write_text("".join(f"{line}\n" for line in references))
        return score_files("nsc", str(tmp_path / "h"), str(tmp_path / "r"))

    return score_lines


def test_clitics_and_punctuation_are_tokens():
    assert (
        " ".join(tokenize("Bo's dog didn't pay $3.50!", "seg"))
        == "Bo 's dog did n't pay $ 3 . 50 !"
    )


def test_bleu_is_over_the_corpus_not_a_mean_over_sentences():
    scores = score(
        "seg",
        ["the cat sat on a mat", "he left"],
        ["the cat sat on the mat", "he left early today"],
    )
    assert (scores["bleu1"], scores["bleu2"]) == pytest.approx((68.1, 59.5), abs=0.05)


@given(PAIRS, st.sampled_from([1, 2]))
def test_bleu_matches_sacrebleu(pairs, order):
    written, gold = zip(*pairs, strict=True)
    peer = BLEU(tokenize="none", smooth_method="none", max_ngram_order=order)
    expected = peer.corpus_score(written, [gold]).score
    assert score("seg", written, gold)[f"bleu{order}"] == pytest.approx(expected)


@given(PAIRS)
def test_rouge_matches_rouge_score(pairs):
    peer = RougeScorer(["rougeL"], tokenizer=types.SimpleNamespace(tokenize=str.split))
    expected = statistics.mean(peer.score(gold, text)["rougeL"].fmeasure for text, gold in pairs)
    assert score("seg", *zip(*pairs, strict=True))["rouge_l"] == pytest.approx(100 * expected)


def test_no_ngram_spans_two_outputs():
    scores = score("seg", ["a b a b", "a b a"], ["x", "x"])
    assert (scores["distinct2"], scores["distinct3"]) == (2 / 5, 2 / 3)


def test_a_copy_of_a_given_or_an_earlier_sentence_is_a_repeat():
    filled = [("A.", "bo ran", "C c c.", "Bo ran!"), ("A.", "B.", "B.")]
    found = text_section("nsc", [Story("", each, (1, 2)) for each in filled], filled)["whole"]
    assert (found["words"], found["repeats"]) == (3.5, 0.5)


def test_only_nsc_ignores_case():
    assert score("nsc", ["BO RAN"], ["bo ran"])["bleu2"] == 100
    assert score("seg", ["BO RAN"], ["bo ran"])["bleu2"] == 0


def test_empty_outputs_score_zero():
    assert set(score("nsc", ["", ""], GOLD).values()) == set(score("nsc", [], []).values()) == {0}


@pytest.mark.parametrize(
    "hypotheses",
    [
        WRITTEN,
        [*WRITTEN, ""],
        [json.dumps({"generated": sentences}) for sentences in ([], ["Bo hid.", "Di sang."])],
    ],
)
@pytest.mark.parametrize(
    "references", [[*GOLD, ""], NSC, PROSE, [json.dumps({"story": story}) for story in PROSE]]
)
def test_every_kind_of_file_gives_the_same_scores(score_lines, hypotheses, references):
    assert score_lines(hypotheses, references) == score("nsc", WRITTEN, GOLD)


def test_stories_can_be_piped_in_as_references(tmp_path, monkeypatch):
    (tmp_path / "h").write_text("\n".join(WRITTEN))
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("\n".join(NSC).encode())))
    assert score_files("nsc", str(tmp_path / "h"), "-") == score("nsc", WRITTEN, GOLD)


@pytest.mark.parametrize(
    ("hypotheses", "references", "message"),
    [
        (GOLD[:1], NSC, "1 outputs, but .* has 2 references"),
        (GOLD, GOLD[:1], "2 outputs, but .* has 1 references"),
        (GOLD, [], "holds no references"),
        (GOLD, WRITTEN, "r:1: the reference is empty"),
        (GOLD[:1], ["Ann baked. [MASK] All ate."], "r:1: sentence 2 is not given"),
        (NSC, GOLD, r"h:1: an output holds \[MASK\]"),
        (['{"id": 1}'], GOLD, 'h:1: no "generated"'),
    ],
)
def test_files_that_do_not_pair_up_are_refused(score_lines, hypotheses, references, message):
    with pytest.raises(UserError, match=message):
        score_lines(hypotheses, references)


@pytest.mark.parametrize("references", ["test.response", "test.post"])
def test_published_grf_outputs_get_their_published_scores(real_data, references):
    seg = real_data / "seg"
    scores = score_files("seg", str(seg / "grf-story.txt"), str(seg / references))
    assert (scores["bleu1"], scores["bleu2"]) == pytest.approx((26.10, 10.95), abs=0.005)
    assert (scores["distinct2"], scores["distinct3"]) == pytest.approx((0.378, 0.622), abs=0.0005)
