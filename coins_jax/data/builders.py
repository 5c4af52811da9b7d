"""ROCStories and GLUCOSE as TensorFlow Datasets."""

import typing
from collections.abc import Iterator

import numpy as np
import tensorflow_datasets as tfds

from coins_jax.core.io.builders import Example, FromFiles, Text, Texts
from coins_jax.data.glucose import read_annotations
from coins_jax.data.records import RuleForm
from coins_jax.data.stories import read_stories, story_to_json


class RocStories(FromFiles):
    """Five-sentence stories by crowd workers (Mostafazadeh et al., 2016)."""

    HOMEPAGE = "https://cs.rochester.edu/nlp/rocstories"
    FEATURES = {"id": Text, "story": Texts, "missing": tfds.features.Sequence(np.int32)}

    def read(self, path: str) -> Iterator[Example]:
        return map(story_to_json, read_stories(path))


class Glucose(FromFiles):
    """Crowd workers' causal rules about stories (Mostafazadeh et al., 2020). CC BY-NC 4.0."""

    HOMEPAGE = "https://github.com/ElementalCognition/glucose"
    FEATURES = {
        "id": Text,
        "story": Texts,
        "sentence": np.int32,
        "form": Text,
        "effect": Texts,
        "cause": Texts,
    }

    def read(self, path: str) -> Iterator[Example]:
        for form in typing.get_args(RuleForm):
            for each in read_annotations(path, form):
                yield {
                    "id": each.story.id,
                    "story": list(each.story.sentences),
                    "sentence": each.slot + 1,
                    "form": form,
                    "effect": list(each.effect),
                    "cause": list(each.cause),
                }
