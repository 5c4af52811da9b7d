"""COPA, Story Cloze and CausalBank as TensorFlow Datasets."""

import tarfile
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import tensorflow_datasets as tfds
from etils.epath import Path

from coins_jax.core.io import reading
from coins_jax.core.io.builders import Example, FromFiles, Text
from erec_jax.data.pair_files import parse_pairs
from erec_jax.data.questions import question_to_json, read_questions
from erec_jax.data.records import Task

_QUESTION = {"id": Text, "choice1": Text, "choice2": Text, "asks_for": Text, "answer": np.int32}


def _questions(path: str, task: Task) -> Iterator[Example]:
    """`answer` counts from 1, and is -1 where it is withheld."""
    records = map(question_to_json, read_questions(path, task))
    return (record | {"answer": record["answer"] or -1} for record in records)


class Copa(FromFiles):
    """Choice of Plausible Alternatives (Roemmele, Bejan and Gordon, 2011). BSD 2-Clause."""

    HOMEPAGE = "https://asgordon.github.io"
    URL = f"{HOMEPAGE}/downloads/COPA-resources.tgz"
    FEATURES = {"premise": Text, **_QUESTION}

    def download(self, manager: tfds.download.DownloadManager) -> Mapping[str, Sequence[Path]]:
        # TFDS would unpack it with TensorFlow.
        with tarfile.open(archive := manager.download(self.URL)) as members:
            members.extractall(folder := archive.parent / "unpacked", filter="data")
        halves = {"train": "copa-dev.xml", "test": "copa-test.xml"}
        return {
            split: [folder / "COPA-resources/datasets" / name] for split, name in halves.items()
        }

    def read(self, path: str) -> Iterator[Example]:
        return _questions(path, "copa")


class RocStoryCloze(FromFiles):
    """The Story Cloze Test (Mostafazadeh et al., 2016). TFDS has a `story_cloze` of its own."""

    HOMEPAGE = "https://cs.rochester.edu/nlp/rocstories"
    FEATURES = {f"sentence{number}": Text for number in range(1, 5)} | _QUESTION

    def read(self, path: str) -> Iterator[Example]:
        return _questions(path, "sct")


class CausalBank(FromFiles):
    """Causes and effects mined from the web."""

    HOMEPAGE = "https://github.com/eecrazy/CausalBank"
    FEATURES = {"cause": Text, "effect": Text}

    def read(self, path: str) -> Iterator[Example]:
        for file in reading.data_files(path):
            yield from ({"cause": a, "effect": b} for a, b in parse_pairs(file, "copa"))
