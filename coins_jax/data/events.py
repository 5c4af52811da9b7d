"""A rule's two sides as events in plain words, and whether a sentence tells such an event."""

import re

from coins_jax.core.text.rules import CONNECTIVE, plain
from coins_jax.core.text.words import base_form, content_word, find_words

# The one connective that GLUCOSE has in both directions.
CAUSES = ">Causes/Enables>"
# The share of an event's words that a sentence must have.
TOLD = 1 / 3


def bare(sentence: str) -> str:
    """The sentence as one side of a rule."""
    return plain(sentence.replace(">", " ")).rstrip("!") or sentence.replace(">", "?")


def known_and_open(rule: str, relation: int) -> tuple[str, str]:
    """Of an Effect (0) or Cause (1) rule. One without a connective is all open side."""
    *before, after = map(plain, CONNECTIVE.split(rule, maxsplit=1))
    if not before:
        return "", after
    return (after, before[0]) if relation else (before[0], after)


def to_rule(sentence: str, event: str, relation: int) -> str:
    """In GLUCOSE's spelling: the event as an effect (0) or a cause (1) of the sentence."""
    known = bare(sentence)
    return f"{event} {CAUSES} {known}" if relation else f"{known} {CAUSES} {event}"


def _content(text: str) -> set[str]:
    # A general rule's variables have an underscore, and match nothing.
    return {content_word(word[0]) for word in find_words(text)} - {""}


def told(event: str, sentence: str) -> float:
    """The share of the event's content words, after its subject, that the sentence has."""
    words = _content(event.partition(" ")[2])
    return len(words & _content(sentence)) / len(words) if words else 0


def retold(event: str, sentence: str) -> str:
    """The event in the sentence's tense, or the sentence itself if that words it otherwise."""
    if told(event, sentence) < 1:
        return bare(sentence)
    # Of several forms of a word, the first is the likeliest to be the main verb's.
    forms = {base_form(word[0]): word[0].lower() for word in reversed(find_words(sentence))}
    has = {word[0] for word in find_words(sentence)}

    def in_tense(word: re.Match[str]) -> str:
        return word[0] if word[0] in has else forms.get(base_form(word[0]), word[0])

    return re.sub(r"(?<= )(?<! to )(?<!n't )[a-z]+?(?=n't\b|[^\w'-]|$)", in_tense, event)
