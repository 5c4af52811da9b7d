import random

import pytest

from coins_jax.core import config_files, configs
from coins_jax.core.errors import UserError
from coins_jax.data.splits import History, build_corpus, fingerprint
from coins_jax.settings import Settings

DEFAULTS = config_files.read_config("coins", {"rules": "general"})


def sentences(n):
    return [f"Ann had {n} cats.", "They ran off.", "She looked.", "Bo helped Ann.", "All was well."]


def corpus(earlier=None, **data):
    settings = configs.build(Settings, DEFAULTS | {f"data.{key}": v for key, v in data.items()})
    return build_corpus(settings, earlier or History())


@pytest.fixture
def write(tmp_path):
    def write(name, lines):
        (tmp_path / name).write_text("\n".join(lines))
        return tmp_path / name

    return write


def table(numbers):
    return ["\t".join(sentences(n)) for n in numbers]


def nsc(numbers):
    return [f"{a} {b} [MASK] {e}\t{c} {d.lower()}" for a, b, c, d, e in map(sentences, numbers)]


def glucose(numbers):
    rows = [f"{' '.join(sentences(n))},They ran off.,A runs >Enables> B looks" for n in numbers]
    return ["story,selected_sentence,3_generalNL", *rows]


def keys(records):
    return set(map(fingerprint, records))


def test_splits_do_not_depend_on_the_order_of_rows(write):
    rows = table([*range(20), 3, 3, 7])
    first = corpus(train=write("a.tsv", rows), held_out=0.2)
    second = corpus(train=write("b.tsv", random.Random(0).sample(rows, len(rows))), held_out=0.2)
    assert first.report["splits"] == second.report["splits"]
    parts = [keys(first.train), keys(first.dev), keys(first.test)]
    assert parts == [keys(second.train), keys(second.dev), keys(second.test)]
    assert list(map(len, parts)) == [12, 4, 4]
    assert len(set.union(*parts)) == 20
    assert keys(corpus(train=write("a.tsv", rows), held_out=0.2, split_seed=1).test) != parts[2]


def test_scored_and_held_out_stories_leave_all_training_data(write):
    built = corpus(
        train=write("train.tsv", table(range(30))),
        dev=write("dev.txt", nsc([0, 1, 2, 40])),
        test=write("test.txt", nsc([2, 3, 4, 41])),
        glucose=write("rules.csv", glucose(range(3, 25))),
        held_out=0.1,
        max_test=1,
    )
    assert built.report["removed"] == {
        "train_stories_in_dev_or_test": 5,
        "train_stories_held_out_for_annotator": 2,
        "annotations_in_dev_or_test": 2,
        "dev_stories_seen_elsewhere": 1,
    }
    sizes = {name: split["size"] for name, split in built.report["splits"].items()}
    assert sizes == {"train": 23, "dev": 3, "test": 1, "annotator_train": 18, "annotator_dev": 2}
    trained = keys(built.train + built.annotator_train)
    assert not trained & keys(built.dev + built.test + built.annotator_dev)


def test_lower_cased_gold_gets_its_case_back_from_the_story_files(write):
    built = corpus(train=write("train.tsv", table(range(9))), test=write("test.txt", nsc([1, 50])))
    assert [story.gold[1] for story in built.test] == ["Bo helped Ann.", "bo helped ann."]
    assert built.report["case_restored"]["test"] == 1


def test_stories_that_init_from_trained_on_are_never_scored(write):
    earlier = corpus(train=write("a.tsv", table(range(20)))).history
    later = corpus(earlier, train=write("b.tsv", table(range(24))), split_seed=5)
    assert not keys(later.dev + later.test) & set(earlier.trained)
    with pytest.raises(UserError, match=r"test\.txt:\d+: init_from's models trained on this"):
        corpus(
            earlier, train=write("b.tsv", table(range(40))), test=write("test.txt", nsc(range(9)))
        )


def test_an_empty_split_is_refused(write):
    with pytest.raises(UserError, match=r"train split is empty.*data\.train"):
        corpus(train=write("train.tsv", table([1, 2])), test=write("test.txt", nsc([1])))


def test_the_published_overlaps_are_found(real_data):
    built = corpus(
        train=real_data / "rocstories",
        dev=real_data / "nsc/dev_MASK_baseline.txt",
        test=real_data / "nsc/test_MASK_baseline.txt",
        glucose=real_data / "glucose/gpt2_dev",
    )
    assert built.report["removed"]["train_stories_in_dev_or_test"] == 1955
    assert len(keys(built.annotations)) == 963 - 38 - 38
    assert len(built.test) == 4909
