"""Cleaning English text and splitting it into sentences."""

import enum
import itertools
import re
import unicodedata
from collections.abc import Iterable

_INVISIBLE = dict.fromkeys(map(ord, "\u00ad\u200b\u2060\ufeff"))
_OPENING = "\"'([\u201c\u2018\u00ab"
_CLOSING = "\"')]\u201d\u2019\u00bb"
_STOPS = (".", "!", "?", "\u2026")
_QUOTATION = re.compile('(?<!\\w)"[^"]*"|\u201c[^\u201c\u201d]*\u201d')
_ABBREVIATION = re.compile(
    r"(mrs?|ms|dr|prof|rev|sgt|capt|lt|gen|gov|sen|st|mt|ave|jr|sr|inc|co|vs|oz|lbs?|ft|approx"
    r"|jan|feb|aug|sept?|oct|nov|dec|ph\.d|(?![ap]\.m)([a-z]\.)+[a-z]|(?-i:[A-Z]))\.",
    re.I,
)
_LOOSE_END = re.compile(r"([ap]\.m|etc)\.$|\.\.$|\u2026$", re.I)
# Capitalised only at the start of a sentence.
_OPENER = re.compile(
    r"(He|She|It|We|They|You|His|Her|My|Our|Their|The|This|That|There|One|So|But|And|Then|When"
    r"|After|However|Now|Finally|Everyone)\b"
)
_PRONOUN_I = re.compile(r"I\b(?!\.)")
_SPEAKER = re.compile(r"\w+ (said|asked|cried|shouted|yelled|replied|exclaimed|whispered)[.,]")
_SHORTEST_GUESS = 3


class Break(enum.IntEnum):
    """How likely a sentence is to end at a space. Each comment shows such a space."""

    NEVER = 0
    COMMA = 1  # left, she
    CAPITAL = 2  # left I / left, Tom
    POSSIBLE = 3  # left She / Dr. Lee / "Go!" she
    PROBABLE = 4  # left. she / the Dr. She
    CERTAIN = 5  # left. She


def clean(text: str) -> str:
    """Single spaces, none at the ends, composed accents and no invisible characters."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", text.translate(_INVISIBLE))
    return " ".join(text.split())


def detokenize(text: str) -> str:
    """Undoes the spaces that SEG's files put around punctuation."""
    text = re.sub(r'" ?([^"]*?) ?"', r'"\1"', clean(text))
    return re.sub(r" (?=[.,!?;:%)])|(?<=[($]) ", "", text)


def ends_sentence(text: str) -> bool:
    return text.rstrip(_CLOSING + " ").endswith(_STOPS)


def split_sentences(text: str) -> list[str]:
    """The sentences of `text`. Joined by spaces they are `clean(text)` again."""
    words = clean(text).split()
    return _cut(words, (at for at, rank in _breaks(words).items() if rank >= Break.PROBABLE))


def split_into(text: str, count: int, weakest: Break = Break.COMMA) -> list[str]:
    """Splits `text` into the `count` sentences that a format promises, at the likeliest breaks.

    At most one break is a guess, ranked `weakest` or better, and no certain break is passed over.
    Where that cannot give `count` sentences, the result is that of `split_sentences`.
    """
    words = clean(text).split()
    breaks = _breaks(words)
    cuts = sorted((at for at in breaks if breaks[at] >= Break.PROBABLE), key=lambda at: -breaks[at])
    if len(cuts) == count - 2:
        edges = [0, *cuts, len(words)]
        guesses = [
            at
            for at, rank in breaks.items()
            if rank >= weakest and all(abs(at - edge) >= _SHORTEST_GUESS for edge in edges)
        ]
        cuts += sorted(guesses, key=lambda at: -breaks[at])[:1]
    elif 0 < count <= len(cuts) and breaks[cuts[count - 1]] < Break.CERTAIN:
        cuts = cuts[: count - 1]
    return _cut(words, cuts)


def _cut(words: list[str], cuts: Iterable[int]) -> list[str]:
    edges = itertools.pairwise([0, *sorted(cuts), len(words)])
    return [" ".join(words[start:end]) for start, end in edges if start < end]


def _breaks(words: list[str]) -> dict[int, Break]:
    """The rank of the space before each word but the first."""
    text = " ".join(words)
    quoted: set[int] = set()
    for match in _QUOTATION.finditer(text):
        first = text.count(" ", 0, match.start()) + 1
        quoted.update(range(first, first + match[0].count(" ")))
    ranks = {at: _rank(words, at) for at in range(1, len(words))}
    return ranks | {at: min(ranks[at], Break.POSSIBLE) for at in quoted}


def _rank(words: list[str], at: int) -> Break:
    before, after = words[at - 1].lstrip(_OPENING), words[at].lstrip(_OPENING)
    if not any(map(str.isalnum, after)):
        return Break.NEVER
    if not ends_sentence(before):
        if _OPENER.match(after) or (before.endswith('"') and after[0].isupper()):
            return Break.POSSIBLE
        pauses = before.endswith((",", ";"))
        if _PRONOUN_I.match(after) or (pauses and after[0].isupper()):
            return Break.CAPITAL
        return Break.COMMA if pauses else Break.NEVER
    is_grade = len(before) == 2 and at > 1 and words[at - 2] in ("a", "an")
    if _ABBREVIATION.fullmatch(before) and not is_grade:
        return Break.PROBABLE if _OPENER.match(after) or _PRONOUN_I.match(after) else Break.POSSIBLE
    closes_quote = not before.endswith(_STOPS)
    if closes_quote and _SPEAKER.match(" ".join(words[at : at + 2])):
        return Break.POSSIBLE
    if after[0].islower():
        return Break.POSSIBLE if closes_quote or _LOOSE_END.search(before) else Break.PROBABLE
    return Break.CERTAIN
