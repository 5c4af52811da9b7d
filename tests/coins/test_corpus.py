"""The bundled corpus."""

import collections
import dataclasses

from coins_jax.core import config_files
from coins_jax.core.text.leaks import text_key
from coins_jax.data import events
from coins_jax.data.glucose import read_annotations
from coins_jax.data.splits import SAMPLE, History, build_corpus, with_sample
from coins_jax.data.stories import read_stories
from coins_jax.settings import Settings

CORPUS = str(SAMPLE / "stories.jsonl")


def test_each_sentence_has_rules_and_most_foretell_the_next():
    stories, annotations = read_stories(CORPUS), read_annotations(CORPUS, "specific")
    assert len({story.key for story in stories}) == len(stories) >= 1500
    assert {len(story.sentences) for story in stories} == {5}
    assert len(annotations) == 5 * len(stories) and all(a.effect and a.cause for a in annotations)
    told = [
        events.told(events.known_and_open(a.effect[0], 0)[1], a.story.sentences[a.slot + 1])
        for a in annotations[:1000]
        if a.slot < 4
    ]
    assert sum(share >= events.TOLD for share in told) > 0.7 * len(told)


def test_it_shares_no_story_with_the_public_data(real_data):
    """Not even two sentences."""
    ours = {text_key(text): story.id for story in read_stories(CORPUS) for text in story.sentences}
    for name in ("rocstories_full", "rocstories", "nsc"):
        for story in read_stories(str(real_data / name)):
            shared = collections.Counter(
                filter(None, map(ours.get, {*map(text_key, story.sentences)}))
            )
            assert max(shared.values(), default=0) < 2, story


def test_a_run_with_no_data_takes_a_part_of_it_and_keeps_the_splits_apart():
    settings = config_files.to_settings(Settings, "coins", {"data.sample_size": 40})
    corpus = build_corpus(dataclasses.replace(settings, data=with_sample(settings)), History())
    assert [*map(len, (corpus.train, corpus.annotator_train, corpus.test))] == [40, 40, 16]
    given = {each.story.key for each in corpus.given}
    assert given >= {story.key for story in corpus.train}
    assert given.isdisjoint(story.key for story in corpus.dev + corpus.test)
