"""Train, dev and test stories and the annotator's data, kept apart from each other."""

import dataclasses
import math
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from etils import epath

from coins_jax.core.errors import UserError
from coins_jax.core.io.datasets import for_split
from coins_jax.core.io.files import hash_texts, read_json
from coins_jax.core.training.batching import draw
from coins_jax.data.glucose import read_annotations
from coins_jax.data.records import Annotation, Story
from coins_jax.data.stories import read_stories, with_gaps, with_task_gap
from coins_jax.settings import DATA_PATHS, Data, Settings

SAMPLE = Path(__file__).parent.parent / "sample"
# The corpus's stories in a run's dev set, and in its test set.
SCORED = 16
Records = Sequence[Story | Annotation]


class History(NamedTuple):
    """Fingerprints of the stories that a run's models trained on, and of those held out."""

    trained: Collection[str] = frozenset()
    held_out: Collection[str] = frozenset()

    @classmethod
    def read(cls, path: epath.Path) -> "History":
        return cls(**{name: set(keys) for name, keys in read_json(path).items()})


@dataclasses.dataclass(frozen=True)
class Corpus:
    train: list[Story]
    dev: list[Story]
    test: list[Story]
    annotator_train: list[Annotation]
    annotator_dev: list[Annotation]
    # All that training may read, however few the annotator learns from.
    given: list[Annotation]
    history: History
    # Sizes, hashes and what was removed, for results.json.
    report: dict[str, Any]

    @property
    def stories(self) -> list[Story]:
        return self.train + self.dev + self.test

    @property
    def annotations(self) -> list[Annotation]:
        return self.annotator_train + self.annotator_dev


def fingerprint(record: Story | Annotation) -> str:
    return (record if isinstance(record, Story) else record.story).fingerprint


def content_hash(records: Records) -> str:
    """Changes with the records' content and order, but not with their file's name or encoding."""

    def content(record: Story | Annotation) -> str:
        if isinstance(record, Story):
            # An id that is only the file's name and line is no part of the content.
            name = "" if record.where.endswith(record.id) else record.id
            return repr((name, record.sentences, record.missing))
        return repr((record.story.sentences, record.slot, record.effect, record.cause))

    return hash_texts(map(content, records))


def with_sample(settings: Settings) -> Data:
    """The bundled sample's paths if no data is named; otherwise the data as it is."""
    data = settings.data
    if not data.sample or any(getattr(data, name) for name in DATA_PATHS):
        return dataclasses.replace(data, sample=False)
    # The corpus has specific rules only.
    if data.sample_size and settings.form == "specific":
        size, corpus = data.sample_size, str(SAMPLE / "stories.jsonl")
        caps = {"max_train": size, "max_glucose": size, "max_dev": SCORED, "max_test": SCORED}
        unset: dict[str, Any] = {key: most for key, most in caps.items() if not getattr(data, key)}
        data = dataclasses.replace(data, train=corpus, glucose=corpus, **unset)
    else:
        train, dev, test, rules = (
            str(SAMPLE / f"{n}.csv") for n in ("train", "dev", "test", "rules")
        )
        data = dataclasses.replace(data, train=train, dev=dev, test=test, glucose=rules)
    triples, atomic, omcs = (str(SAMPLE / n) for n in ("conceptnet.tsv", "atomic.csv", "omcs.txt"))
    return dataclasses.replace(data, conceptnet=triples, atomic=atomic, omcs=omcs)


def restore_case(stories: Sequence[Story], sources: Iterable[Story]) -> tuple[list[Story], int]:
    """Gives lower-cased gold sentences the spelling that `sources` have, and counts the stories."""
    spellings = {source.key: source.sentences for source in sources}

    def restored(story: Story) -> Story:
        sentences = list(story.sentences)
        for slot, cased in enumerate(spellings.get(story.key, ())):
            if slot in story.missing and sentences[slot] == cased.lower():
                sentences[slot] = cased
        return dataclasses.replace(story, sentences=tuple(sentences))

    results = list(map(restored, stories))
    return results, sum(new != old for new, old in zip(results, stories, strict=True))


def _without[Record: (Story, Annotation)](
    records: list[Record], fingerprints: Collection[str]
) -> list[Record]:
    return [record for record in records if fingerprint(record) not in fingerprints]


def _draw[Record: (Story, Annotation)](
    records: list[Record], count: int, seed: int
) -> list[Record]:
    return draw(records, list(map(fingerprint, records)), count, seed)


def _first_rows(annotations: list[Annotation], count: int, seed: int) -> list[Annotation]:
    """Story by story, since the rows of one share their reading of it."""
    order = sorted(
        annotations,
        key=lambda each: (
            hash_texts([str(seed), fingerprint(each)]),
            each.slot,
            each.effect,
            each.cause,
        ),
    )
    return order[:count]


def _fingerprints(*groups: Records) -> set[str]:
    return {fingerprint(record) for group in groups for record in group}


def build_corpus(settings: Settings, earlier: History) -> Corpus:
    """Reads and splits the data. `earlier` is the history of the run that this one starts from."""
    data, seed = settings.data, settings.data.split_seed
    if not data.train:
        raise UserError("data.train is not set; name your stories with --config.data.train=PATH")

    def read(split: str) -> list[Story]:
        stories = read_stories(for_split(path, split)) if (path := getattr(data, split)) else []
        if split == "test":
            return [with_task_gap(story, settings.task) for story in stories]
        return [with_gaps(story, settings) for story in stories]

    def for_scoring(stories: list[Story]) -> list[Story]:
        """Test stories have the task's gap, so that scores compare."""
        if data.gaps == "task":
            return stories
        return [with_task_gap(dataclasses.replace(s, missing=()), settings.task) for s in stories]

    def hold_out[Record: (Story, Annotation)](
        records: list[Record], stories: int, taken: Collection[str]
    ) -> list[Record]:
        return _draw(_without(records, taken), math.ceil(data.held_out * stories), seed)

    pool, dev, test = map(read, ("train", "dev", "test"))
    glucose = read_annotations(data.glucose, settings.form) if data.glucose else []
    inputs: dict[str, Records] = {"train": pool, "dev": dev, "test": test, "glucose": glucose}
    hashes = {name: content_hash(records) for name, records in inputs.items() if records}
    if seen := [story for story in test if fingerprint(story) in earlier.trained]:
        raise UserError(
            f"{seen[0].where}: init_from's models trained on this story ({len(seen)} of data.test "
            "in all); remove those from data.test, or start from another run"
        )

    pool_size = len(_fingerprints(pool))
    test = test or for_scoring(hold_out(pool, pool_size, {*earlier.trained, *_fingerprints(dev)}))
    not_for_dev = {*earlier.trained, *_fingerprints(test)}
    named_dev = len(dev)
    dev = _without(dev, not_for_dev) if dev else hold_out(pool, pool_size, not_for_dev)
    # Whole dev and test sets stay out of training, however few of their stories this run scores.
    scored = _fingerprints(dev, test)
    annotations = _without(glucose, scored)
    annotator_dev = hold_out(annotations, len(_fingerprints(annotations)), earlier.trained)
    held_out = {*earlier.held_out, *_fingerprints(annotator_dev)}
    annotator_train = given = _without(annotations, held_out)
    if data.max_glucose:
        annotator_train = _first_rows(annotator_train, data.max_glucose, seed)
        annotator_dev = _first_rows(
            annotator_dev, math.ceil(data.held_out * data.max_glucose), seed
        )
    unscored = _without(pool, scored)
    train = _without(unscored, held_out)
    removed = {
        "train_stories_in_dev_or_test": len(pool) - len(unscored),
        "train_stories_held_out_for_annotator": len(unscored) - len(train),
        "annotations_in_dev_or_test": len(glucose) - len(annotations),
        "dev_stories_seen_elsewhere": max(0, named_dev - len(dev)),
    }

    train, dev, test = (
        _draw(stories, most, seed) if most else stories
        for stories, most in ((train, data.max_train), (dev, data.max_dev), (test, data.max_test))
    )
    sources = [*(annotation.story for annotation in glucose), *pool]
    (dev, dev_restored), (test, test_restored) = (restore_case(s, sources) for s in (dev, test))

    splits: dict[str, Records] = {"train": train, "dev": dev, "test": test}
    if glucose:
        splits |= {"annotator_train": annotator_train, "annotator_dev": annotator_dev}
    for name, records in splits.items():
        if not records:
            key = "glucose" if name.startswith("annotator") else name
            raise UserError(
                f"the {name} split is empty once the splits are kept apart; give data.{key} "
                "more stories that the other splits lack"
            )
    report = {
        "bundled_sample": data.sample,
        "inputs": hashes,
        "splits": {
            name: {"size": len(records), "hash": hash_texts(sorted(map(fingerprint, records)))}
            for name, records in splits.items()
        },
        "removed": removed,
        "case_restored": {"dev": dev_restored, "test": test_restored},
    }
    trained = {*earlier.trained, *_fingerprints(train, annotator_train)}
    history = History(sorted(trained), sorted(held_out))
    return Corpus(train, dev, test, annotator_train, annotator_dev, given, history, report)
