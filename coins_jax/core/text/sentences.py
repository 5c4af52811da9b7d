"""Cleaning English text and splitting it into sentences."""

import bisect
import enum
import itertools
import re
import unicodedata
from collections.abc import Iterable

from coins_jax.core.errors import UserError

_INVISIBLE = dict.fromkeys(map(ord, "\u00ad\u200b\u2060\ufeff"))
_OPENING = "\"'([\u201c\u2018\u00ab"
_CLOSING = "\"')]\u201d\u2019\u00bb"
_STOPS = (".", "!", "?", "\u2026")
# Standing alone, these lean on the word after them, and other symbols on the word before.
_LEADING = "([\u201c\u2018\u00ab$\u00a3\u20ac#\u00bf\u00a1-\u2013\u2014"
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")
_QUOTATION = re.compile('(?<!\\w)"[^"]*"|\u201c[^\u201c\u201d]*\u201d')
_ABBREVIATION = re.compile(
    r"(mrs?|ms|dr|prof|rev|sgt|capt|lt|gen|gov|sen|st|mt|ave|jr|sr|inc|co|vs|oz|lbs?|ft|approx"
    r"|col|maj|fr|hon|rep|pres|blvd|rd|dept|corp|ltd|bros|tbsp|tsp"
    r"|jan|feb|aug|sept?|oct|nov|dec|ph\.d|(?![ap]\.m)([a-z]\.)+[a-z]|(?-i:[A-Z]))\.",
    re.I,
)
_BEFORE_NUMBER = re.compile(
    r"(Nos?|(?i:vol|fig|pp?|ch|rm|apt|ext|sec|art|hwy|rt|mar|apr|ju[nl]))\."
)
_LOOSE_END = re.compile(r"([ap]\.m|etc)\.$|\.\.$|\u2026$", re.I)
# Capitalised only at the start of a sentence.
_OPENER = re.compile(
    r"(He|She|It|We|They|You|His|Her|My|Our|Their|The|This|That|There|One|So|But|And|Then|When"
    r"|After|However|Now|Finally|Everyone)\b"
)
_PRONOUN_I = re.compile(r"I\b(?!\.)")
_SPEAKER = re.compile(
    r"(?!(He|She|They|We|It|The)\b)([A-Z][\w.'-]* ){1,3}(\w+ly )?(said|asked|cried|shouted|yelled"
    r"|replied|exclaimed|whispered|called|screamed|answered|wondered|muttered|demanded|added"
    r"|gasped|begged|thought|says|asks)\b[.,]?|(He|She|They|We) (said|asked)[.,]"
)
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
        if _HALF_CHARACTER.search(text):
            raise UserError(f"{text[:40]!a} holds half a character; give it as UTF-8")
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
    """The rank of the space before each word that can start a sentence but the first."""
    starts = [0, *itertools.accumulate(len(word) + 1 for word in words)]
    # The first word of each quotation, by its last.
    quotations = {
        bisect.bisect(starts, match.end() - 1) - 1: bisect.bisect(starts, match.start()) - 1
        for match in _QUOTATION.finditer(" ".join(words))
    }
    quoted = {at for last, first in quotations.items() for at in range(first + 1, last + 1)}
    groups = _with_symbols(words, {*quotations.values()})
    texts = [text for _, text in groups]
    ranks, sentence_start = {}, 0
    for number, (at, _) in enumerate(groups[1:], start=1):
        rank = _rank(texts, number, is_speech=quotations.get(at - 1) == sentence_start)
        # The number of an item in a list is no sentence.
        is_number = at - 1 == sentence_start and re.fullmatch(r"\d+\.", words[at - 1])
        ranks[at] = (
            Break.NEVER if is_number else min(rank, Break.POSSIBLE) if at in quoted else rank
        )
        sentence_start = at if ranks[at] >= Break.PROBABLE else sentence_start
    return ranks


def _with_symbols(words: list[str], opens_quotation: set[int]) -> list[tuple[int, str]]:
    """Each word with the stops and closing marks that follow it, and where its symbols start."""
    groups: list[tuple[int, str]] = []
    start = None
    for at, word in enumerate(words):
        if word[0].isalnum() or any(map(str.isalnum, word)):
            groups.append((at if start is None else start, word.lstrip(_OPENING + _LEADING)))
            start = None
        elif start is None and (word[-1] in _LEADING or at in opens_quotation):
            start = at
        elif start is None and groups and word[0] in (*_CLOSING, *_STOPS, ",", ";"):
            groups[-1] = groups[-1][0], groups[-1][1][-20:] + word
    return groups


def _rank(words: list[str], at: int, is_speech: bool) -> Break:
    """`is_speech` says that the sentence so far is one quotation."""
    before, after = words[at - 1], words[at]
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
    if after[0].isdigit() and _BEFORE_NUMBER.fullmatch(before):
        return Break.POSSIBLE
    closes_quote = not before.endswith(_STOPS)
    if closes_quote and (speaker := _SPEAKER.match(" ".join(words[at : at + 5]))):
        is_call = is_speech and not before.rstrip(_CLOSING).endswith(".")
        if is_call or speaker[0].endswith((".", ",")):
            return Break.POSSIBLE
    if after[0].islower():
        return Break.POSSIBLE if closes_quote or _LOOSE_END.search(before) else Break.PROBABLE
    return Break.CERTAIN


_TOKEN = re.compile(r"\w+(?=n't\b)|n't\b|'(?:s|m|d|re|ve|ll)\b|\w+|[^\w\s]")


def tokenize(text: str) -> list[str]:
    """Words, clitics and punctuation marks."""
    return _TOKEN.findall(text.replace("\u2019", "'"))
