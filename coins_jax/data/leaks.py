"""Which stories are also in another set. A missing sentence without gold matches any text."""

import collections
import itertools
from collections.abc import Iterable, Sequence

from coins_jax.core.text.leaks import text_key
from coins_jax.data.records import Story


def shared(stories: Iterable[Story], others: Sequence[Story]) -> set[str]:
    """The keys of the `stories` that are among `others`."""
    keys, by_sentence = {other.key for other in others}, collections.defaultdict(list)
    for other in others:
        for sentence in filter(None, other.sentences):
            by_sentence[text_key(sentence)].append(other)

    def is_shared(story: Story) -> bool:
        alike = (other for text in story.sentences for other in by_sentence.get(text_key(text), ()))
        return story.key in keys or any(_fills(story, o) or _fills(o, story) for o in alike)

    return {story.key for story in stories if is_shared(story)}


def _fills(story: Story, gapped: Story) -> bool:
    """Whether `story` is `gapped` with some text in its gaps, wherever each ends its sentences."""
    if not gapped.unknown:
        return False
    runs = itertools.groupby(gapped.sentences, key=bool)
    passages = [text_key("".join(texts)) for is_given, texts in runs if is_given]
    start = passages.pop(0) if gapped.sentences[0] else ""
    end = passages.pop() if gapped.sentences[-1] else ""
    rest = story.key.removeprefix(start)
    if not (story.key.startswith(start) and rest.endswith(end)):
        return False
    rest = rest.removesuffix(end)
    for passage in passages:
        _, found, rest = rest.partition(passage)
        if not found:
            return False
    return True
