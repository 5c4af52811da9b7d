"""Train, dev and test questions, kept apart from each other."""

import dataclasses
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from coins_jax.core.batching import draw
from coins_jax.core.datasets import for_split
from coins_jax.core.errors import UserError
from coins_jax.core.files import hash_texts
from erec_jax.data.pairs import pair_files
from erec_jax.data.questions import read_questions, require_answers
from erec_jax.data.records import Question
from erec_jax.settings import DATA_PATHS, Settings

SAMPLE = Path(__file__).parent.parent / "sample"
_FIRST_NUMBER = re.compile(r"\D*0*[01]")


@dataclasses.dataclass(frozen=True)
class Splits:
    train: list[Question]
    dev: list[Question]
    test: list[Question]
    # For the intermediate stage.
    choices: list[Question]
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
    data = dataclasses.replace(data, nli=str(SAMPLE / "nli.csv"))
    return dataclasses.replace(settings, data=data)


def fingerprint(question: Question) -> str:
    return hash_texts(sorted(question.keys))


def _without(
    questions: Sequence[Question], others: Sequence[Question], *, ids: bool = False
) -> list[Question]:
    keys = {key for other in others for key in other.keys}
    names = {other.id for other in others if other.id and ids}
    return [q for q in questions if q.id not in names and keys.isdisjoint(q.keys)]


def _share_ids(*files: Sequence[Question]) -> bool:
    """Whether an id means the same in these files. It does not if each numbers its own rows."""
    return all(files) and not all(any(_FIRST_NUMBER.fullmatch(q.id) for q in f) for f in files)


def _draw(questions: Sequence[Question], count: float, seed: int) -> list[Question]:
    return draw(questions, list(map(fingerprint, questions)), math.ceil(round(count, 6)), seed)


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
        pool = list({fingerprint(question): question for question in pool + dev + test}.values())
        dev, test, split = [], _draw(pool, 0.3 * len(pool), seed), "7:3"
    elif not test and _is_all_of_copa(pool):
        test, split = [question for question in pool if int(question.id) > 500], "official"
    elif not test:
        test, split = _draw(_without(pool, dev), share * len(pool), seed), "carved"

    def apart(
        questions: list[Question], name: str, others: list[Question], other: str
    ) -> list[Question]:
        """Without `others`, counting those that go for another reason than being carved out."""
        kept = _without(
            questions, others, ids=split != "7:3" and _share_ids(named[name], named[other])
        )
        carved = set(map(id, questions)) & set(map(id, others))
        removed[f"{name}_questions_in_{other}"] = len(questions) - len(kept) - len(carved)
        return kept

    removed: dict[str, int] = {}
    pool = apart(pool, "train", test, "test")
    dev = apart(dev or _draw(pool, share * len(pool), seed), "dev", test, "test")
    # Whole dev and test sets stay out of training, however few of their questions this run scores.
    train = apart(pool, "train", dev, "dev")
    held_out = {pair.key for question in dev + test for pair in question.revealing_pairs()}

    wanted = {"train": train, "dev": dev, "test": test}
    if data.choices:
        named["choices"] = [
            question
            for file in pair_files(data.choices)
            for question in read_questions(str(file), task)
        ]
        require_answers(named["choices"])
        wanted["choices"] = [
            question
            for question in _without(named["choices"], dev + test)
            if held_out.isdisjoint(pair.key for pair in question.revealing_pairs())
        ]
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
            name: {"size": len(questions), "hash": hash_texts(sorted(map(fingerprint, questions)))}
            for name, questions in splits.items()
        },
        "removed": removed,
    }
    return Splits(**{"choices": []} | splits, held_out=held_out, report=report)


def _content_hash(questions: Sequence[Question]) -> str:
    return hash_texts(repr(dataclasses.replace(question, where="")) for question in questions)
