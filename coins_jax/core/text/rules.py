"""GLUCOSE's spelling of a rule: `a cause >Causes/Enables> its effect`."""

import re

from coins_jax.core.text.leaks import text_key

CONNECTIVE = re.compile(r">(?:Causes/Enables|Motivates|Enables|Causes|Results in)>")
# What GLUCOSE has in a cell without a rule.
NO_RULE = ("", "escaped", "answered")


def sides_of(rule: str) -> list[str]:
    """Both, if it is well formed."""
    sides = CONNECTIVE.split(rule)
    is_whole = len(sides) == 2 and all(text_key(side) and ">" not in side for side in sides)
    return sides if is_whole else []


def is_circular(rule: str) -> bool:
    return len({*map(text_key, sides_of(rule))}) == 1


def plain(side: str) -> str:
    """`Ann feel(s) glad.` becomes `Ann feels glad`."""
    return " ".join(re.sub(r"\((e?s)\)", r"\1", side).split()).rstrip(".")
