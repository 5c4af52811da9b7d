"""Train, dev and test questions, kept apart from each other."""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from coins_jax.core.errors import UserError
from coins_jax.core.io.datasets import for_split
from coins_jax.core.io.files import hash_texts
from coins_jax.core.training.batching import draw
from erec_jax.data.pairs import pair_files
from erec_jax.data.questions import read_questions, require_answers
from erec_jax.data.records import Question, keys_of, without
from erec_jax.settings import DATA_PATHS, Data, Settings

SAMPLE = Path(__file__).parent.parent / "sample"


@dataclasses.dataclass(frozen=True)
class Splits:
    train: list[Question]
    dev: list[Question]
    test: list[Question]
    # For the intermediate stage.
    choices: list[Question]
    # The keys of the dev and test questions, which no corpus may hold.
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
    data = dataclasses.replace(data, nli=str(SAMPLE / "nli.csv"))
    return dataclasses.replace(settings, data=data)


def _fingerprints(questions: Sequence[Question]) -> list[str]:
    return [question.fingerprint for question in questions]


def _draw(questions: Sequence[Question], count: float, seed: int) -> list[Question]:
    return draw(questions, _fingerprints(questions), math.ceil(round(count, 6)), seed)


def _fold(questions: Sequence[Question], size: float, data: Data) -> list[Question]:
    """Each fold takes the next `size` questions of one draw, so no two folds share any."""
    earlier = set(_fingerprints(_draw(questions, data.fold * size, data.split_seed)))
    drawn = _draw(questions, (data.fold + 1) * size, data.split_seed)
    found = [question for question in drawn if question.fingerprint not in earlier]
    if data.fold and not found:
        raise UserError(f"data.fold={data.fold} is past the last fold; folds count from 0")
    return found


def _is_all_of_copa(questions: Sequence[Question]) -> bool:
    ids = {q.id for q in questions if ".xml:" in q.where.lower()}
    return ids == set(map(str, range(1, 1001))) and len(questions) == len(ids)


def build_splits(settings: Settings) -> Splits:
    data, task = settings.data, settings.task
    if not data.train:
        raise UserError("data.train is not set; name your questions with --config.data.train=PATH")
    named = {
        name: list(read_questions(for_split(path, name), task))
        if (path := getattr(data, name))
        else []
        for name in ("train", "dev", "test")
    }
    pool, dev, test = named.values()
    is_labelled = any(question.answer is not None for question in test)
    require_answers(pool + dev + (test if is_labelled else []))

    share, seed, split = settings.fine_tuning.held_out, data.split_seed, "named"
    if task == "copa" and data.split == "7:3":
        require_answers(test)
        pool = list({question.fingerprint: question for question in pool + dev + test}.values())
        dev, test, split = [], _draw(pool, 0.3 * len(pool), seed), "7:3"
    elif not test and _is_all_of_copa(pool):
        test, split = [question for question in pool if int(question.id) > 500], "official"
    elif not test:
        test, split = _fold(without(pool, keys_of(dev)), share * len(pool), data), "carved"
    if data.fold and split != "carved":
        raise UserError(
            f"data.fold carves the test set out of data.train, but this one is {split}; "
            "name only training questions, with data.split=official"
        )

    def apart(questions: list[Question], others: list[Question], label: str) -> list[Question]:
        """Without `others`, counting those that go for another reason than being carved out."""
        kept = without(questions, keys_of(others))
        carved = set(map(id, questions)) & set(map(id, others))
        removed[label] = len(questions) - len(kept) - len(carved)
        return kept

    removed: dict[str, int] = {}
    pool = apart(pool, test, "train_questions_in_test")
    dev = apart(dev or _draw(pool, share * len(pool), seed), test, "dev_questions_in_test")
    # Whole dev and test sets stay out of training, however few of their questions this run scores.
    train = apart(pool, dev, "train_questions_in_dev")
    held_out = keys_of(dev + test)

    wanted = {"train": train, "dev": dev, "test": test}
    if data.choices:
        named["choices"] = [
            question
            for file in pair_files(data.choices)
            for question in read_questions(str(file), task)
        ]
        require_answers(named["choices"])
        wanted["choices"] = without(named["choices"], held_out)
        removed["choices_in_dev_or_test"] = len(named["choices"]) - len(wanted["choices"])

    splits = {}
    for name, questions in wanted.items():
        if not questions:
            raise UserError(
                f"the {name} split is empty once the splits are kept apart; give data.{name} "
                "more questions that the other splits lack"
            )
        most = getattr(data, f"max_{name}")
        splits[name] = _draw(questions, most, seed) if most else questions
    report = {
        "bundled_sample": data.sample,
        "test_split": split,
        "inputs": {name: _content_hash(found) for name, found in named.items() if found},
        "splits": {
            name: {"size": len(questions), "hash": hash_texts(sorted(_fingerprints(questions)))}
            for name, questions in splits.items()
        },
        "removed": removed,
    }
    return Splits(**{"choices": []} | splits, held_out=held_out, report=report)


def _content_hash(questions: Sequence[Question]) -> str:
    return hash_texts(repr(dataclasses.replace(question, where="")) for question in questions)
