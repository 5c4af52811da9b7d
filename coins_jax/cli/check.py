"""The `check` command: what a file of stories or rules is read as. It needs no model."""

import functools
from collections.abc import Collection, Sequence

from coins_jax.core import inspection, tables
from coins_jax.core.datasets import for_split
from coins_jax.core.inspection import Summary, spread, words
from coins_jax.core.rows import is_json
from coins_jax.data import glucose, silver
from coins_jax.data.records import RuleForm, Story
from coins_jax.data.stories import read_any, story_to_json
from coins_jax.data.story_files import story_files

KINDS = "stories", "rules", "silver"


def _guess(path: str) -> str:
    head = inspection.head(story_files(path)[0])
    names = tables.column_names(tables.parse_json(head[0])) if is_json(head) else ()
    if "rulesets" in names:
        return "silver"
    has_rules = glucose.is_header(names) or tables.find_header(head, glucose.is_header)
    return "rules" if has_rules else "stories"


def _counts(keys: Sequence[str], test: Collection[str] | None) -> Summary:
    overlap = {} if test is None else {"also_in_test": len({*keys} & {*test})}
    return {"distinct_stories": len({*keys})} | overlap


def _lengths(stories: Sequence[Story]) -> Summary:
    return {
        "sentences_a_story": spread(len(story.sentences) for story in stories),
        "words_a_sentence": words(text for story in stories for text in story.sentences),
    }


def _stories(test: Collection[str] | None, path: str) -> Summary:
    tables.require_fits(story_files(path))
    stories = list(read_any(path))
    return {
        "stories": len(stories),
        **_counts([story.key for story in stories], test),
        "with_marked_gaps": sum(bool(story.missing) for story in stories),
        "whole": sum(not story.unknown for story in stories),
        **_lengths(stories),
        "first": story_to_json(stories[0]),
    }


def _rules(test: Collection[str] | None, form: RuleForm, path: str) -> Summary:
    found = glucose.read_annotations(path, form)
    first = found[0]
    return {
        "annotations": len(found),
        **_counts([each.story.key for each in found], test),
        "effect_rules": sum(len(each.effect) for each in found),
        "cause_rules": sum(len(each.cause) for each in found),
        "words_a_rule": words(rule for each in found for rule in each.effect + each.cause),
        **_lengths([each.story for each in found]),
        "first": {
            "story": first.story.sentences,
            "sentence": first.slot + 1,
            "effect": first.effect,
            "cause": first.cause,
        },
    }


def _silver(test: Collection[str] | None, form: RuleForm, path: str) -> Summary:
    found = silver.read_silver(path, form)
    sets = [rules for story in found.values() for rules in story.values()]
    lengths = {
        "rules_a_set": spread(map(len, sets)),
        "words_a_rule": words(r for s in sets for r in s),
    }
    return {"rule_sets": len(sets)} | _counts([*found], test) | lengths


def check(source: str, kind: str | None, test: str | None, form: RuleForm) -> Summary:
    keys = {story.key for story in read_any(for_split(test, "test"))} if test else None
    kinds = {
        "stories": functools.partial(_stories, keys),
        "rules": functools.partial(_rules, keys, form),
        "silver": functools.partial(_silver, keys, form),
    }
    return inspection.inspect(source, kind, _guess, kinds)
