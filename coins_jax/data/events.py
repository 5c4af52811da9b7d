"""A rule's two sides as events in plain words, and whether a sentence tells such an event."""

import re

from coins_jax.core.text.words import STOP_WORDS, base_form, find_words

CONNECTIVE = re.compile(r">(?:Causes/Enables|Motivates|Enables|Causes|Results in)>")
# The one connective that GLUCOSE has in both directions.
CAUSES = ">Causes/Enables>"
# The share of an event's words that a sentence must have.
TOLD = 1 / 3


def plain(side: str) -> str:
    """`Ann feel(s) glad.` becomes `Ann feels glad`."""
    return " ".join(re.sub(r"\((e?s)\)", r"\1", side).split()).rstrip(".")


def known_and_open(rule: str, relation: int) -> tuple[str, str]:
    """Of an Effect (0) or Cause (1) rule. One without a connective is all open side."""
    *before, after = map(plain, CONNECTIVE.split(rule, maxsplit=1))
    if not before:
        return "", after
    return (after, before[0]) if relation else (before[0], after)


def to_rule(sentence: str, event: str, relation: int) -> str:
    """In GLUCOSE's spelling: the event as an effect (0) or a cause (1) of the sentence."""
    known = plain(sentence.replace(">", " ")).rstrip("!") or sentence.replace(">", "?")
    return f"{event} {CAUSES} {known}" if relation else f"{known} {CAUSES} {event}"


def _content(text: str) -> list[str]:
    # A general rule's variables have an underscore, and match nothing.
    return [base_form(word[0]) for word in find_words(text) if word[0].isalnum()]


def told(event: str, sentence: str) -> float:
    """The share of the event's content words, after its subject, that the sentence has."""
    words = {*_content(event.partition(" ")[2])} - STOP_WORDS - {"be"}
    return len(words & {*_content(sentence)}) / len(words) if words else 0
