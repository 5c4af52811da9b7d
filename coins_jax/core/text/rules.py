"""GLUCOSE's spelling of a rule: `a cause >Causes/Enables> its effect`."""

import re

CONNECTIVE = re.compile(r">(?:Causes/Enables|Motivates|Enables|Causes|Results in)>")
# What GLUCOSE has in a cell without a rule.
NO_RULE = ("", "escaped", "answered")


def plain(side: str) -> str:
    """`Ann feel(s) glad.` becomes `Ann feels glad`."""
    return " ".join(re.sub(r"\((e?s)\)", r"\1", side).split()).rstrip(".")
