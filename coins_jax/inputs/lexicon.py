"""The recurrent models' vocabulary of whole words, and each word's ConceptNet triples."""

import collections
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from coins_jax.core.text.sentences import detokenize, tokenize
from coins_jax.core.text.words import base_form
from coins_jax.data.conceptnet import Triple
from coins_jax.layouts import PAD, Tokens, unpad

END, UNKNOWN, START = range(3)
TRIPLES_A_WORD = 10


def build(texts: Iterable[str], size: int, triples: Iterable[Triple] | None) -> dict[str, Any]:
    """A `Lexicon` as plain lists: the most frequent words, and the first triples of each."""
    counts = collections.Counter(word for text in texts for word in tokenize(text))
    words = ["[END]", "[UNK]", "[START]", *sorted(counts, key=lambda w: (-counts[w], w))][:size]
    ids = {word: at for at, word in enumerate(words)}
    heads = {word: base_form(word) for word in words} if triples else {}
    # Dictionaries as sets that keep their order.
    found: dict[str, dict[tuple[str, str], None]] = {head: {} for head in heads.values()}
    for head, relation, tail, _ in triples or ():
        if head in found and tail in ids and tail != head and len(found[head]) < TRIPLES_A_WORD:
            found[head][relation, tail] = None
    relations = sorted({relation for pairs in found.values() for relation, _ in pairs})
    return {
        "words": words,
        "relations": relations,
        "triples": [
            [ids[word], ids.get(head, ids[word]), len(words) + relations.index(relation), ids[tail]]
            for word, head in heads.items()
            for relation, tail in found[head]
        ],
    }


class Lexicon:
    """Relations have the ids after the words'. `triples` are rows of word, head, relation, tail."""

    def __init__(
        self, words: Sequence[str], relations: Sequence[str], triples: Sequence[Sequence[int]]
    ):
        self.words, self.entries = words, len(words) + len(relations)
        self.ids = {word: at for at, word in enumerate(words)}
        # The last row stays empty, for PAD.
        self.triples = np.full((len(words) + 1, TRIPLES_A_WORD, 3), PAD, np.int32)
        used: collections.Counter[int] = collections.Counter()
        for word, *triple in triples:
            self.triples[word, used[word]] = triple
            used[word] += 1

    def encode(self, text: str) -> Tokens:
        return np.array([self.ids.get(word, UNKNOWN) for word in tokenize(text)], np.int32)

    def decode(self, tokens: Tokens) -> str:
        text = detokenize(" ".join(self.words[token] for token in unpad(tokens)))
        return re.sub(r" (?=n't\b|'(?:s|m|d|re|ve|ll)\b)", "", text).replace(" - ", "-")
