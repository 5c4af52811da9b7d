"""Train, dev and test questions, kept apart from each other."""

import dataclasses
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from coins_jax.core.batching import draw
from coins_jax.core.errors import UserError
from coins_jax.core.files import hash_texts
from erec_jax.data.questions import read_questions, require_answers
from erec_jax.data.records import Question
from erec_jax.settings import DATA_PATHS, Settings

SAMPLE = Path(__file__).parent.parent / "sample"
_FIRST_NUMBER = re.compile(r"\D*0*[01]")
# COPA's 1,000 questions in one file: the second half is the official test set.
_ALL_OF_COPA = {str(number) for number in range(1, 1001)}


@dataclasses.dataclass(frozen=True)
class Splits:
    train: list[Question]
    dev: list[Question]
    test: list[Question]
    # The keys of the pairs that no corpus may hold.
    held_out: set[str]
    # Sizes, hashes and what was removed, for results.json.
    report: dict[str, Any]


def with_sample(settings: Settings) -> Settings:
    """With the bundled sample's paths if no data is named."""
    data = settings.data
    if not data.sample or any(getattr(data, name) for name in DATA_PATHS):
        return dataclasses.replace(settings, data=dataclasses.replace(data, sample=False))
    train, dev, test = (str(SAMPLE / f"{settings.task}_{n}.csv") for n in ("train", "dev", "test"))
    pairs = str(SAMPLE / {"copa": "pairs.csv", "sct": "stories.txt"}[settings.task])
    data = dataclasses.replace(data, train=train, dev=dev, test=test, pairs=pairs)
    return dataclasses.replace(settings, data=data)


def fingerprint(question: Question) -> str:
    return hash_texts(sorted(question.keys))


def _without(questions: list[Question], others: Sequence[Question], *, ids: bool) -> list[Question]:
    keys = {key for other in others for key in other.keys}
    names = {other.id for other in others if other.id and ids}
    return [q for q in questions if q.id not in names and keys.isdisjoint(q.keys)]


def _share_ids(*files: Sequence[Question]) -> bool:
    """Whether an id means the same in these files. It does not if each numbers its own rows."""
    return not all(any(_FIRST_NUMBER.fullmatch(q.id) for q in file) for file in files)


def build_splits(settings: Settings) -> Splits:
    data, task = settings.data, settings.task
    if not data.train:
        raise UserError("data.train is not set; name your questions with --config.data.train=PATH")
    named = {
        name: list(read_questions(path, task))
        for name in ("train", "dev", "test")
        if (path := getattr(data, name))
    }
    pool, dev, test = named["train"], named.get("dev", []), named.get("test", [])
    is_labelled = any(question.answer is not None for question in test)
    require_answers(pool + dev + (test if is_labelled else []))

    def some(questions: list[Question], count: float) -> list[Question]:
        return draw(questions, list(map(fingerprint, questions)), math.ceil(count), data.split_seed)

    def apart(
        questions: list[Question], name: str, others: list[Question], source: str
    ) -> list[Question]:
        in_both = name in named and source in named
        return _without(questions, others, ids=in_both and _share_ids(named[name], named[source]))

    share, split = settings.fine_tuning.held_out, "named" if test else "carved"
    if task == "copa" and data.split == "7:3":
        everything = pool + dev + test
        require_answers(everything)
        pool = list({fingerprint(question): question for question in everything}.values())
        dev, test, split = [], some(pool, 3 * len(pool) / 10), "7:3"
    elif (
        not test
        and task == "copa"
        and {question.id for question in pool} == _ALL_OF_COPA
        and data.train.endswith(".xml")
    ):
        test, split = [question for question in pool if int(question.id) > 500], "named"
    elif not test:
        test = some(_without(pool, dev, ids=False), share * len(pool))
    unseen = apart(pool, "train", test, "test")
    named_dev = len(dev)
    dev = apart(dev, "dev", test, "test") if dev else some(unseen, round(share * len(unseen), 6))
    # Whole dev and test sets stay out of training, however few of their questions this run scores.
    train = apart(unseen, "train", dev, "dev")
    held_out = {pair.key for question in dev + test for pair in question.revealing_pairs()}
    removed = {
        "train_questions_in_test": len(pool) - len(unseen),
        "train_questions_in_dev": len(unseen) - len(train),
        "dev_questions_in_test": max(0, named_dev - len(dev)),
    }

    splits = {}
    for name, questions in (("train", train), ("dev", dev), ("test", test)):
        if not questions:
            raise UserError(
                f"the {name} split is empty once the splits are kept apart; give data.{name} "
                "more questions that the other splits lack"
            )
        most = getattr(data, f"max_{name}")
        splits[name] = some(questions, most) if most else questions
    report = {
        "bundled_sample": data.sample,
        "test_split": split,
        "inputs": {name: _content_hash(questions) for name, questions in named.items()},
        "splits": {
            name: {"size": len(questions), "hash": hash_texts(sorted(map(fingerprint, questions)))}
            for name, questions in splits.items()
        },
        "removed": removed,
    }
    return Splits(**splits, held_out=held_out, report=report)


def _content_hash(questions: Sequence[Question]) -> str:
    return hash_texts(repr(dataclasses.replace(question, where="")) for question in questions)
