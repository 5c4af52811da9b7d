"""`score` pairs each output with its references, whatever their order and layout."""

import json

import pytest
import sacrebleu

STORIES = {
    "a": ["Ann baked.", "It rose.", "Bo came in.", "He ate it.", "All left."],
    "b": ["Cy ran.", "Rain fell.", "She hid well.", "Di sang on.", "Sun came."],
}
MIDDLES = {name: " ".join(story[2:4]) for name, story in STORIES.items()}
WITH_IDS = [{"id": name, "story": story} for name, story in STORIES.items()]


@pytest.fixture
def score(command, tmp_path):
    def run(*contents, task="nsc", status=0):
        for number, lines in enumerate(contents):
            texts = (line if isinstance(line, str) else json.dumps(line) for line in lines)
            (tmp_path / str(number)).write_text("\n".join(texts) + "\n")
        flags = [f"--references={tmp_path}/{number}" for number in range(1, len(contents))]
        flags += f"--task={task}", f"--hypotheses={tmp_path}/0"
        printed = command("coins", "score", *flags, status=status)
        return printed if status else json.loads(printed)

    return run


def outputs(*ids):
    return [{"id": name, "generated": [MIDDLES[of]]} for name, of in zip(ids, "ba", strict=True)]


@pytest.mark.parametrize(
    ("written", "gold"),
    [
        (outputs("b", "a"), WITH_IDS),
        (outputs("b", "a"), [{"id": name, "reference": text} for name, text in MIDDLES.items()]),
        (outputs("1:2", "1:1"), [*MIDDLES.values()]),
        (
            [
                {
                    "id": "x",
                    "story": s,
                    "generated": s[2:4],
                    "steps": [{"position": 3}, {"position": 4}],
                }
                for s in reversed(STORIES.values())
            ],
            [*map(" ".join, STORIES.values())],
        ),
    ],
)
def test_outputs_in_another_order_are_paired(score, written, gold):
    assert score(written, gold)["bleu2"] == 100


@pytest.mark.parametrize(
    ("written", "gold", "message"),
    [
        (outputs("b", "c"), WITH_IDS, "0:2: this id is not in"),
        (outputs("b", "b"), WITH_IDS, "0:2: this id is not in"),
        (outputs("in.txt:2", "in.txt:1"), [*MIDDLES.values()], "not in the order of their ids"),
        (outputs(1, 0), [*MIDDLES.values()], "not in the order of their ids"),
    ],
)
def test_outputs_that_cannot_be_paired_are_refused(score, written, gold, message):
    assert message in score(written, gold, status=1)


@pytest.mark.parametrize("between", [" ", "\n"])
def test_prose_gives_the_references_of_a_table_whatever_the_outputs(score, between):
    written = [f"{text} And more." for text in MIDDLES.values()]
    prose = ["\n\n".join(map(between.join, STORIES.values()))]
    assert score(written, prose) == score(written, map("\t".join, STORIES.values()))


def test_several_references_match_sacrebleu(score):
    written = ["the cat sat on the mat", "a dog ran off"]
    gold = [["the cat lay on a mat", "the dog ran off at once"], ["a cat sat", "a dog left"]]
    peer = sacrebleu.BLEU(max_ngram_order=2, tokenize="none", smooth_method="none")
    assert score(written, *gold)["bleu2"] == pytest.approx(peer.corpus_score(written, gold).score)
    assert score(written, written, gold[0])["rouge_l"] == 100
