"""Events: the verbs of a text, with their lemmas and character spans."""

import functools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from coins_jax.core.errors import UserError

TaggerName = Literal["textblob", "spacy"]
# For the words of each text: the lemma of each verb, by position.
Tagger = Callable[[Sequence[Sequence[str]]], Iterable[dict[int, str]]]

# Tags do not tell their use as auxiliaries from their use as main verbs, so they are never events.
AUXILIARIES = frozenset(["be", "have", "do"])
SPACY_MODEL = "en_core_web_sm"

_WORD = re.compile(r"\w+(?=n't\b)|n't\b|(?<=\w)'(?:s|d|m|re|ve|ll)\b|\w+(?:-\w+)*|\S", re.I)
_STARTS_SENTENCE = frozenset('.!?"\u201c')
_ARTICLES = frozenset(["a", "an", "the", "my", "your", "his", "its", "our", "their"])
_SUBJECTS = frozenset(["i", "he", "she", "we", "they"])
_BEFORE_BASE_FORM = frozenset(["to", "n't", "please", "you", "who", "let"])


class Event(NamedTuple):
    lemma: str
    start: int
    end: int


def find_events(texts: Sequence[str], tagger: TaggerName) -> list[list[Event]]:
    """The events of each text. `text[start:end]` is the verb as it is written there."""
    matches = [list(_WORD.finditer(text.replace("\u2019", "'"))) for text in texts]
    verbs = find_verbs([[word[0] for word in words] for words in matches], tagger)
    return [
        [Event(lemma, *words[at].span()) for at, lemma in lemmas.items()]
        for words, lemmas in zip(matches, verbs, strict=True)
    ]


def find_verbs(texts: Sequence[Sequence[str]], tagger: TaggerName) -> Iterator[dict[int, str]]:
    """For texts given as words: the lower-cased lemma of each event, by position."""
    for lemmas in load_tagger(tagger)(texts):
        lowered = {at: lemma.lower() for at, lemma in lemmas.items() if lemma[:1].isalpha()}
        yield {at: lemma for at, lemma in lowered.items() if lemma not in AUXILIARIES}


@functools.cache
def load_tagger(name: TaggerName) -> Tagger:
    """Libraries are imported here, so that models without events never wait for them."""
    return {"textblob": _textblob, "spacy": _spacy}[name]()


def _textblob() -> Tagger:
    import lemminflect
    from textblob.en import parser

    @functools.lru_cache(maxsize=2**16)
    def lemma(word: str, *, guess: bool) -> str:
        return next(iter(lemminflect.getLemma(word, "VERB", lemmatize_oov=guess)), "")

    def verbs(words: Sequence[str]) -> Iterator[tuple[int, str]]:
        lowered = [word.lower() for word in words]
        previous = [".", *lowered]
        # A capital that only starts a sentence, or shouts, marks no name.
        spelt = [
            low
            if (before in _STARTS_SENTENCE or word.isupper())
            and word not in parser.lexicon
            and low in parser.lexicon
            else word
            for word, low, before in zip(words, lowered, previous, strict=False)
        ]
        tags = [tag for _, tag in parser.find_tags(spelt)]
        # TextBlob gives each word its most frequent tag, so "a drop" and "they walk" need context.
        before, before_tag = "", ""
        for at, (word, tag) in enumerate(zip(lowered, tags, strict=True)):
            if "'" in word or tag == "MD":
                pass
            elif tag.startswith("VB"):
                if before not in _ARTICLES:
                    yield at, lemma(word, guess=True)
            elif tag.startswith(("NN", "JJ")) or word == "like":
                base = lemma(word, guess=False)
                wants_base = before in _BEFORE_BASE_FORM or before_tag == "MD"
                if before in _SUBJECTS or (wants_base and base == word and tag != "NNP"):
                    yield at, base
            if tag != "RB" or word == "n't":
                before, before_tag = word, tag

    return lambda texts: (dict(verbs(words)) for words in texts)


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
