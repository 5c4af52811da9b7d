"""English words and their lemmas, by TextBlob's tagger and LemmInflect. They load on first use."""

import functools
import importlib.metadata
import importlib.util
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

Part = Literal["VERB", "NOUN"]

_WORD = re.compile(r"\w+(?=n't\b)|n't\b|(?<=\w)'(?:s|d|m|re|ve|ll)\b|\w+(?:-\w+)*|\S", re.I)
_STARTS_SENTENCE = frozenset('.!?"\u201c')
_ARTICLES = frozenset(["a", "an", "the", "my", "your", "his", "its", "our", "their"])
_SUBJECTS = frozenset(["i", "he", "she", "we", "they"])
_BEFORE_BASE_FORM = frozenset(["to", "n't", "please", "you", "who", "let"])
_STOP_WORDS = """
    a about above after again against all am an and any are as at be because been before being below
    between both but by can could did do does down during each few for from had has have he her here
    hers him his how i if in into is it its just me more most my no nor not now of off on once only
    or other our out over own same she should so some such than that the their them then there these
    they this those through to too under until up very was we were what when where which while who
    why will with would you your
"""
STOP_WORDS = frozenset(_STOP_WORDS.split())


def find_words(text: str) -> list[re.Match[str]]:
    return list(_WORD.finditer(text.replace("\u2019", "'")))


@functools.lru_cache(maxsize=2**16)
def lemma(word: str, part: Part, *, guess: bool) -> str:
    """Empty if the dictionary lacks the word as that part of speech, unless told to `guess`."""
    import lemminflect

    return next(iter(lemminflect.getLemma(word, part, lemmatize_oov=guess)), "")


def base_form(word: str) -> str:
    """In lower case, and by the dictionary alone."""
    lowered = word.lower()
    return lemma(lowered, "VERB", guess=False) or lemma(lowered, "NOUN", guess=False) or lowered


@functools.lru_cache(maxsize=2**16)
def content_word(word: str) -> str:
    """Its base form, or nothing for a word that only holds a sentence together."""
    base = base_form(word)
    return base if word.isalnum() and STOP_WORDS.isdisjoint((word.lower(), base)) else ""


@functools.cache
def _parser() -> Any:
    """TextBlob's tagger without the package around it, which takes seconds to import NLTK."""
    folder = Path(str(importlib.metadata.distribution("textblob").locate_file("textblob")))
    spec = importlib.util.spec_from_file_location("textblob_text", folder / "_text.py")
    assert spec and spec.loader
    spec.loader.exec_module(text := importlib.util.module_from_spec(spec))
    return text.Parser(text.Lexicon(path=str(folder / "en/en-lexicon.txt")), language="en")


def lemmas(words: Sequence[str], *, nouns: bool = False) -> Iterator[tuple[int, str]]:
    """The position and the lemma of each verb of a text and, if wanted, of each noun."""
    parser = _parser()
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
                yield at, lemma(word, "VERB", guess=True)
            elif nouns:
                yield at, lemma(word, "NOUN", guess=False)
        elif tag.startswith(("NN", "JJ")) or word == "like":
            base = lemma(word, "VERB", guess=False)
            wants_base = before in _BEFORE_BASE_FORM or before_tag == "MD"
            if before in _SUBJECTS or (wants_base and base == word and tag != "NNP"):
                yield at, base
            elif nouns and tag.startswith("NN"):
                yield at, lemma(word, "NOUN", guess=False) or word
        if tag != "RB" or word == "n't":
            before, before_tag = word, tag
