"""Questions, pairs and the splits."""

import csv
import json
import random
import tracemalloc

import numpy as np
import pytest

from coins_jax.core import config_files, configs
from coins_jax.core.errors import UserError
from coins_jax.core.io import files
from erec_jax.data import pairs
from erec_jax.data.pairs import PairStream, pair_files
from erec_jax.data.questions import question_to_json, read_questions
from erec_jax.data.records import Pair, Question
from erec_jax.data.splits import SAMPLE, build_splits
from erec_jax.settings import Settings

HEADER = "premise,choice1,choice2,asks_for"
ROW = "It fell.,It broke.,It flew.,effect"
CUP = Pair("The cup fell.", "It broke.")


@pytest.fixture
def saved(tmp_path):
    def save(text, name="data.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(text.encode())
        return str(tmp_path / name)

    return save


def questions(path, task="copa"):
    return list(read_questions(str(path), task))


def read_pairs(path, task="copa"):
    return list(PairStream(pair_files(str(path)), task))


def splits(preset="", **values):
    values = {key.replace("data_", "data."): str(value) for key, value in values.items()}
    return build_splits(
        configs.build(Settings, config_files.read_config(f"erec:{preset}") | values)
    )


@pytest.mark.parametrize(
    "text",
    [
        f"id,{HEADER},answer\n7,{ROW},2\n",
        "\ufeffMy questions;;\r\n\r\nAnswer;Asks for;Choice 2;Choice 1;Premise;ID;Note\r\n"
        "2.0;Effect;It flew.;It  broke. ;It fell.;7;x\r\n;;;;;;\r\n",
        '{"premise": "It fell.", "choice1": "It broke.", "choice2": "It flew.", '
        '"question": "effect", "label": 1, "idx": 7}',
        '{"index": "7", "premise": "It fell.", "ask-for": "effect", "hypothesis1": "It broke.", '
        '"hypothesis2": "It flew.", "label": 1}',
        '<?xml version="1.0"?>\n<copa-corpus><item id="7" asks-for="effect" '
        'most-plausible-alternative="2">\n<p>It\nfell.</p><a1>It broke.</a1><a2>It flew.</a2>'
        "</item></copa-corpus>",
    ],
)
def test_layouts_give_the_same_question(saved, text):
    want = Question("7", ("It fell.",), ("It broke.", "It flew."), "effect", 1)
    assert questions(saved(text)) == [want]
    assert questions(saved(json.dumps(question_to_json(want)))) == [want]


@pytest.mark.parametrize(("labels", "want"), [("01", [0, 1]), ("12", [0, 1]), ("00", [0, 0])])
def test_a_label_base_that_the_values_show_is_used(saved, labels, want):
    path = saved(f"{HEADER},label\n" + "".join(f"{ROW},{label}\n" for label in labels))
    assert [question.answer for question in questions(path)] == want


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{HEADER},label\n{ROW},1\n{ROW},1\n", ":2: cannot tell whether `label` counts from 0"),
        (f"{HEADER},label\n{ROW},0\n{ROW},2\n", ":2: cannot tell whether `label` counts from 0"),
        (f"{HEADER},answer\n{ROW},1\n{ROW},0\n", ":3: the answer is '0'.* from 1: 1 or 2"),
        ("premise,choice1,choice2,answer\nA.,B.,C.,1\n", ":2: no direction"),
        (f"{HEADER}\nA.,B.,C.,why\n", ":2: the direction is 'why'"),
        (f"{HEADER}\nA.,,C.,cause\n", ":2: a choice is missing"),
        ('{"premise": ["A."], "choice1": "B.", "choice2": "C."}', ":1: the premise is missing"),
        ('{"premise": "Cut off \\ud83d"}', ":1: .* half a character"),
        ("premise,choice1,choice3\nA.,B.,C.\n", ":2: has choice1, choice3"),
        ("sentence1,sentence2,ending1,ending2\nA.,B.,C.,D.\n", ":2: .*task=sct"),
        ("<copa-corpus>\n<item><p>A.</item>\n", ":2: bad XML"),
        ("It fell.,It broke.,It flew.,1\n", ":1: no header"),
        (f"{HEADER}\n", "holds no questions"),
    ],
)
def test_unclear_questions_are_refused(saved, text, message):
    with pytest.raises(UserError, match=message):
        questions(saved(text))


def test_published_questions(real_data):
    xml = questions(real_data / "copa/copa-dev.xml")
    gold = [line.split()[1:].index("1") for line in (real_data / "copa/gold.dev").open()]
    assert [question.answer for question in xml] == gold
    superglue = questions(real_data / "copa/superglue_val.jsonl")
    assert [(q.pairs, q.answer) for q in superglue] == [(q.pairs, q.answer) for q in xml[400:]]
    assert len(questions(real_data / "ecare/dev.jsonl")) == 2132
    with (real_data / "story_cloze/valnew.csv").open() as file:
        want = [int(row["AnswerRightEnding"]) - 1 for row in csv.DictReader(file)]
    assert [q.answer for q in questions(real_data / "story_cloze/valnew.csv", "sct")] == want
    assert {q.answer for q in questions(real_data / "story_cloze/testnew.csv", "sct")} == {None}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.csv", "Title,\nEffect,Cause\nIt broke.,The cup fell.\n"),
        ("p.tsv", "the cup fell\tit broke\n"),
        ("p.csv", "The cup fell.;It broke.\n"),
        ("p.jsonl", '{"cause": "The cup fell.", "effect": "It broke."}'),
        ("q.csv", f"{HEADER},answer\nIt broke.,It flew.,The cup fell.,cause,2\n"),
        ("bank.txt", "because\tit broke ,\tthe cup fell .\n"),
        ("bank.txt", '"because"\t"it broke"\t"the cup fell"\t\n'),
        ("bank.txt", ", so\tthe cup fell\tit broke .\n"),
        ("because_mode/on_the_back_of", "on the back of\tit broke\tthe cup fell\n"),
        ("therefore_mode.txt", "whereupon\tthe cup fell\tit broke\n"),
        ("sets.txt", 'the_cup_fell,["it_broke"]\n'),
        ("triples.txt", "IsA\tcup\tthing\nCauses\tthe cup fell\tit broke\nCausesDesire\ta\tb\n"),
        (
            "assertions.csv",
            "/a/[x]\t/r/Causes\t/c/en/the_cup_fell/v\t/c/en/it_broke\t{}\n"
            "/a/[y]\t/r/Causes\t/c/de/a\t/c/en/b\t{}\n",
        ),
    ],
)
def test_layouts_give_the_same_pair_with_its_cause_first(saved, name, text):
    assert read_pairs(saved(text, name)) == [CUP]


@pytest.mark.parametrize(
    "text",
    [
        "Mr. Lee ran, fast. He fell. It hurt.\nAnn won. She smiled.\n",
        "Mr. Lee ran, fast.\nHe fell.\nIt hurt.\n\nAnn won.\nShe smiled.\n",
        "Mr. Lee ran, fast. He\nfell. It hurt.\n\nAnn won. She\nsmiled.\n",
        "Mr. Lee ran, fast.\tHe fell\tIt hurt.\nAnn won.\tShe smiled.\n",
        'id,sentence1,sentence2,sentence3\n1,"Mr. Lee ran, fast.",He fell.,It hurt.\n'
        "2,Ann won.,She smiled.,\n",
    ],
)
def test_running_text_gives_consecutive_sentences(saved, text):
    want = [
        ("Mr. Lee ran, fast.", "He fell."),
        ("He fell.", "It hurt."),
        ("Ann won.", "She smiled."),
    ]
    assert read_pairs(saved(text), "sct") == want


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("It rained, so we left. We got home.\n", ":1: not a layout.*task=sct"),
        ("1\tIt rained.\n2\tWe left.\n", ":1: not a layout"),
        ("then,first\nIt broke.,It fell.\nWe left.,It rained.\n", ":1: unknown header"),
        ("cause,effect\nIt fell.,\n", ":2: 1 filled cell"),
        ("so\ta\tb\nso\tc\td\nwhile\te\tf\n", ":3: cannot tell which side of 'while'"),
        ("IsA\tcup\tthing\n", "holds no causal pairs"),
    ],
)
def test_unclear_pairs_are_refused(saved, text, message):
    with pytest.raises(UserError, match=message):
        read_pairs(saved(text))


def test_published_pairs(real_data):
    counts = {"causal_pairs/conceptnet_cause_sets.txt": 16_567, "conceptnet/cn100k_train.txt": 4614}
    counts["ecare/dev.jsonl"] = 2132
    assert {name: len(read_pairs(real_data / name)) for name in counts} == counts


def test_a_sample_goes_by_content_and_holds_little_in_memory(saved, monkeypatch):
    lines = [f"because\tthe effect number {n}\tthe cause number {n}\n" for n in range(12_000)]
    held_out = {Pair("The effect, number 5!", "The cause number 5").key}

    def sample(count, seed=0):
        stream = PairStream(pair_files(path), "copa", held_out)
        return stream.sample(count, seed), stream.counts

    path = saved("".join(lines))
    peaks = []
    # Imports on first use, and the interpreter's own tables when they grow, are not to count.
    for _ in range(3):
        tracemalloc.start()
        first, counts = sample(100)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert min(peaks) < len("".join(lines)) / 2
    assert (len(set(first)), counts["read"], counts["in_dev_or_test"]) == (100, 12_000, 1)
    assert 4000 < sum(int(pair.first.split()[-1][:-1]) for pair in first) / 100 < 8000

    path = saved("".join(random.Random(0).sample(lines * 2, 24_000)))
    assert sample(100)[0] == first != sample(100, seed=1)[0]
    monkeypatch.setattr(pairs, "MOST_PAIRS", 1000)
    with pytest.raises(UserError, match=r"over 1,000 pairs.*data\.max_pairs"):
        sample(0)


def table(ids, texts):
    rows = (f"{name},P{n}.,A{n}.,B{n}.,effect,1\n" for name, n in zip(ids, texts, strict=True))
    return f"id,{HEADER},answer\n" + "".join(rows)


def test_held_out_questions_leave_training_by_their_text_alone(saved):
    turned_round = "y,a 91!,p91,Other.,cause,1\n"
    found = splits(
        data_train=saved(
            table(["k7", "u", "v", "w", "x"], [1, 2, 3, 81, 4]) + turned_round, "train"
        ),
        data_dev=saved(table(["d", "e"], [81, 90]), "dev"),
        data_test=saved(table(["k7", "t"], [90, 91]), "test"),
    )
    assert [[q.id for q in split] for split in (found.train, found.dev)] == [
        ["k7", "u", "v", "x"],
        ["d"],
    ]
    assert found.report["removed"] == {
        "train_questions_in_test": 1,
        "dev_questions_in_test": 1,
        "train_questions_in_dev": 1,
    }
    assert {Pair("P81", "B81").key, Pair("P90", "A90").key} <= found.held_out


@pytest.mark.parametrize("first_id", [0, 4])
def test_an_id_of_another_file_is_no_leak(saved, first_id):
    train, ids = saved(table(range(1, 11), range(10)), "train"), range(first_id, first_id + 5)
    found = splits(data_train=train, data_test=saved(table(ids, range(50, 55)), "test"))
    assert (len(found.train), len(found.dev), sum(found.report["removed"].values())) == (8, 2, 0)


def test_carved_splits_do_not_depend_on_the_order_of_rows(saved):
    def ids(order, seed=0):
        found = splits(data_train=saved(table(order, order)), data_split_seed=seed)
        return [{q.id for q in split} for split in (found.train, found.dev, found.test)]

    first = ids(range(25))
    assert first == ids(range(24, -1, -1)) != ids(range(25), seed=1)
    assert ([*map(len, first)], len(set.union(*first))) == ([16, 4, 5], 25)


def test_the_folds_test_each_question_once(saved):
    path = saved(table(range(23), range(23)))
    folds = [splits(data_train=path, data_fold=fold) for fold in range(5)]
    assert sorted(int(q.id) for fold in folds for q in fold.test) == [*range(23)]
    assert all(len({q.id for q in fold.train + fold.dev + fold.test}) == 23 for fold in folds)
    with pytest.raises(UserError, match="past the last fold"):
        splits(data_train=path, data_fold=5)
    with pytest.raises(UserError, match="but this one is named"):
        splits(data_train=path, data_test=path, data_fold=1)


def test_copa_splits(real_data):
    dev, test, whole = (real_data / f"copa/copa-{name}.xml" for name in ("dev", "test", "all"))
    official = splits(data_train=dev, data_test=test).report["splits"]
    assert [split["size"] for split in official.values()] == [400, 100, 500]
    assert splits(data_train=whole).report["splits"] == official
    paper = splits("paper", data_train=dev, data_test=test).report
    assert [split["size"] for split in paper["splits"].values()] == [560, 140, 300]
    assert paper["test_split"] == "7:3"
    assert splits("paper", data_train=whole).report["splits"] == paper["splits"]


@pytest.mark.parametrize(
    ("train", "test", "shared"),
    [("test", "valnew", 17), ("test", "testnew", 907), ("val", "valnew", 1556)],
)
def test_story_cloze_overlaps_are_removed(real_data, train, test, shared):
    """Beyond the 15 and 756 equal contexts come those that were only corrected or varied."""
    train, test = (real_data / f"story_cloze/{name}.csv" for name in (train, test))
    found = splits(task="sct", data_train=train, data_test=test)
    assert found.report["removed"]["train_questions_in_test"] == shared
    assert len(found.train) + len(found.dev) == 1871 - shared


@pytest.mark.parametrize(
    "line", ["because\tthing {} fell\twe pushed\n", "We pushed.\tNo {} fell.\n"]
)
def test_a_large_corpus_is_sampled_evenly_from_a_small_part(saved, monkeypatch, line):
    monkeypatch.setattr(files, "LARGE", 1)
    monkeypatch.setattr("erec_jax.data.pairs.BYTES_A_PAIR", 200)
    corpus = pair_files(saved("".join(map(line.format, range(200_000)))))
    found = (stream := PairStream(corpus, "copa")).sample(5000, 0)
    assert len(set(found)) == 5000
    assert stream.counts["read"] < 60_000
    assert found == PairStream(corpus, "copa").sample(5000, 0)
    quarters = np.bincount([int(effect.split()[1]) // 50_000 for _, effect in found])
    assert quarters.min() > 5000 / 8
    # Too thin a part is made up for.
    monkeypatch.setattr("erec_jax.data.pairs.BYTES_A_PAIR", 5)
    assert len(PairStream(corpus, "copa").sample(5000, 0)) == 5000


def test_a_large_corpus_is_hashed_once_until_it_changes(saved, monkeypatch):
    monkeypatch.setattr(files, "LARGE", 1)
    (corpus,) = pair_files(saved("because\ta\tb\n"))
    before = (remembered := files.Digests({})).hash_files([corpus])
    assert before == files.hash_files([corpus])
    with monkeypatch.context() as patch:
        patch.delattr(files, "_digest")
        assert files.Digests(dict(remembered.of_large_files)).hash_files([corpus]) == before
    corpus.write_text("because\ta\tbc\n")
    assert remembered.hash_files([corpus]) != before


SOCIAL = {"context": "Bo fell.", "question": "How does Bo feel?"}
SOCIAL |= {"answerA": "glad", "answerB": "proud", "answerC": "sore"}


def test_social_iqa_has_its_answers_beside_it(saved, tmp_path):
    path = saved(f"{json.dumps(SOCIAL)}\n" * 2, "social/dev.jsonl")
    assert [question.answer for question in questions(path)] == [None, None]
    saved("\ufeff3\r\n\r\n1\r\n", "social/dev-labels.lst")
    first, second = questions(tmp_path / "social")
    assert (first.answer, second.answer, first.asks_for) == (2, 0, "effect")
    assert first.pairs[2] == Pair("Bo fell. How does Bo feel?", "sore")
    assert [pair.second for pair in read_pairs(tmp_path / "social")] == ["Sore.", "Glad."]
    assert len(splits(data_train=SAMPLE / "copa_train.csv", data_choices=path).choices) == 2
    for labels, fault in [("3", ": fewer"), ("3\n1\n2", ": more"), ("3\n0", ":2: '0' is no")]:
        saved(labels, "social/dev-labels.lst")
        with pytest.raises(UserError, match=f"dev-labels.lst{fault}"):
            questions(path)


def test_the_real_social_iqa_is_read_whole(real_data):
    found = questions(real_data / "socialiqa/dev.jsonl")
    labels = (real_data / "socialiqa/dev-labels.lst").read_text().split()
    assert [str(question.answer + 1) for question in found] == labels and len(found) == 1954


@pytest.mark.parametrize("task", ["copa", "sct"])
def test_atomic_and_glucose_give_their_causes_first(saved, task):
    atomic = "event,xNeed,xAttr,xEffect,oReact\n"
    atomic += 'PersonX bakes,"[""to shop""]","[""kind""]",eats,"[""none""]"'
    assert read_pairs(saved(atomic), task) == [
        Pair("To shop.", "PersonX bakes."),
        Pair("PersonX bakes.", "Eats."),
    ]
    glucose = (
        "story,1_specificNL,2_specificNL,6_specificNL\n"
        "Bo fell. He cried.,Bo feel(s) pain >Motivates> Bo cries,escaped,Bo cries and runs"
    )
    stream = PairStream(pair_files(saved(glucose)), task)
    assert list(stream) == [Pair("Bo feels pain.", "Bo cries.")]
    assert stream.counts["without_words"] == 1
