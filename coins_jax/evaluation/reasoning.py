"""Whether a completion's rules are rules, and whether its sentences follow them."""

import collections
import re
from collections.abc import Iterator, Sequence

from coins_jax.core.text.rules import CONNECTIVE, is_circular, sides_of
from coins_jax.core.text.words import STOP_WORDS
from coins_jax.evaluation.completions import Completed, Rules
from coins_jax.evaluation.judge_models import Models, Pair
from coins_jax.evaluation.verdicts import ENTAILED

# The connectives that GLUCOSE has only in the other relation's dimensions.
FOREIGN = {"effect": (">Motivates>", ">Enables>"), "cause": (">Causes>", ">Results in>")}
_VARIABLE = re.compile(r"\b(Some(?:one|thing|where| People))_[A-Z]\b", re.I)
_GLOSS = re.compile(r"\s+\([^()]*\)")
_NAME = re.compile(r"[A-Z][a-z]+\b")
_PRONOUN = re.compile(r"\b(s?he|him|his|her)\b", re.I)

# For each figure: how many have the property, and of how many.
Tally = dict[str, tuple[float, float]]


def in_plain_words(side: str) -> str:
    """`Someone_A feel(s) glad (that it is over)` becomes `Someone feels glad.`"""
    words = _VARIABLE.sub(lambda found: found[1].lower(), _GLOSS.sub("", side)).split()
    text = re.sub(r"\((e?s)\)", r"\1", " ".join(words)).rstrip(".")
    return f"{text[:1].upper()}{text[1:]}."


def _foretold(rules: Rules) -> Iterator[str]:
    """The side of each rule that the story did not yet have. A user may give just that side."""
    for rule in rules.texts:
        if (sides := sides_of(rule)) and not is_circular(rule):
            yield in_plain_words(sides[rules.relation == "effect"])
        elif rules.is_given and not sides:
            yield in_plain_words(CONNECTIVE.sub(" ", rule))


def _unnamed(side: str, sentence: str) -> str:
    """`She wept` does not entail `Ann weeps`, so the name becomes `Someone`."""
    name = _NAME.match(side)
    if not name or name[0].lower() in STOP_WORDS or name[0] in sentence:
        return side
    return f"Someone{side[name.end() :]}" if _PRONOUN.search(sentence) else side


def _pairs(completed: Completed, rules: Rules) -> list[Pair]:
    sentence = completed.story.sentences[rules.slot]
    return [(sentence, _unnamed(side, sentence)) for side in _foretold(rules) if sentence]


def tally(stories: Sequence[Completed], models: Models) -> list[Tally]:
    inferences = models.inferences(
        p for each in stories for r in each.rules for p in _pairs(each, r)
    )

    def of(completed: Completed) -> Tally:
        facts, followed = collections.defaultdict(list), collections.defaultdict(list)
        for rules in (rules for rules in completed.rules if rules.texts):
            holds = any(inferences[pair].entailed > ENTAILED for pair in _pairs(completed, rules))
            if rules.is_given:
                facts["given_rules_obeyed"].append(holds)
                continue
            followed[rules.slot].append(holds)
            for rule in rules.texts:
                facts["rules_well_formed"].append(bool(sides_of(rule)))
                facts["rules_same_sides"].append(is_circular(rule))
                foreign = FOREIGN[rules.relation]
                facts["rules_other_direction"].append(any(each in rule for each in foreign))
        facts["follows_rules"] = list(map(any, followed.values()))
        return {name: (sum(found), len(found)) for name, found in facts.items()}

    return list(map(of, stories))
