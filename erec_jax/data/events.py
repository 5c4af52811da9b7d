"""Events: the verbs of a text, or all its content words, with their lemmas and character spans."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from coins_jax.core.errors import UserError
from coins_jax.core.text.words import content_word, find_words, lemmas

TaggerName = Literal["textblob", "spacy", "words"]
# For the words of each text: the lemma of each verb, by position.
Tagger = Callable[[Sequence[Sequence[str]]], Iterable[dict[int, str]]]

# Tags do not tell their use as auxiliaries from their use as main verbs, so they are never events.
AUXILIARIES = frozenset(["be", "have", "do"])
SPACY_MODEL = "en_core_web_sm"


class Event(NamedTuple):
    lemma: str
    start: int
    end: int


def find_events(texts: Sequence[str], tagger: TaggerName) -> list[list[Event]]:
    """The events of each text. `text[start:end]` is the verb as it is written there."""
    matches = list(map(find_words, texts))
    verbs = find_verbs([[word[0] for word in words] for words in matches], tagger)
    return [
        [Event(lemma, *words[at].span()) for at, lemma in found.items()]
        for words, found in zip(matches, verbs, strict=True)
    ]


def find_verbs(texts: Sequence[Sequence[str]], tagger: TaggerName) -> Iterator[dict[int, str]]:
    """For texts given as words: the lower-cased lemma of each event, by position."""
    for found in load_tagger(tagger)(texts):
        lowered = {at: lemma.lower() for at, lemma in found.items() if lemma[:1].isalpha()}
        yield {at: lemma for at, lemma in lowered.items() if lemma not in AUXILIARIES}


@functools.cache
def load_tagger(name: TaggerName) -> Tagger:
    """Libraries are imported here, so that models without events never wait for them."""
    return {"textblob": _textblob, "spacy": _spacy, "words": _words}[name]()


def _textblob() -> Tagger:
    return lambda texts: (dict(lemmas(words)) for words in texts)


def _words() -> Tagger:
    """Things and states are events too: "rain" and "wet" say more than "get"."""

    def tag(words: Sequence[str]) -> dict[int, str]:
        verbs = dict(lemmas(words))
        return {
            at: verbs.get(at) or content_word(word)
            for at, word in enumerate(words)
            # A capital within a sentence marks a name.
            if at in verbs or not word.istitle() or at == 0 or not words[at - 1].isalnum()
        }

    return lambda texts: map(tag, texts)


def _spacy() -> Tagger:
    try:
        import spacy

        nlp = spacy.load(SPACY_MODEL, exclude=["parser", "ner"])
    except (ImportError, OSError) as error:
        raise UserError(
            f"tagger=spacy needs spaCy and its model; run `pip install spacy && python -m spacy "
            f"download {SPACY_MODEL}`"
        ) from error

    def tagger(texts: Sequence[Sequence[str]]) -> Iterator[dict[int, str]]:
        for text in nlp.pipe(spacy.tokens.Doc(nlp.vocab, list(words)) for words in texts):
            yield {word.i: word.lemma_ for word in text if word.tag_.startswith("VB")}

    return tagger
