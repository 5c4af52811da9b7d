"""The `check` command: what a file of stories or rules is read as. It needs no model."""

import functools
from collections.abc import Sequence
from typing import get_args

from coins_jax.core.io import inspection, reading, tables
from coins_jax.core.io.datasets import for_split
from coins_jax.core.io.inspection import Summary, spread, words
from coins_jax.core.io.tables import Row
from coins_jax.data import glucose, leaks, silver
from coins_jax.data.records import RuleForm, Story
from coins_jax.data.stories import read_any, story_to_json
from coins_jax.data.story_files import story_files

KINDS = "stories", "rules", "silver"


def _first_row(path: str) -> Row | None:
    head = inspection.head(story_files(path)[0])
    if tables.is_json(head):
        return next(tables.json_rows(head))
    header = tables.find_header(head, glucose.is_header)
    return header and Row(header.line, dict.fromkeys(header.columns))


def _guess(path: str) -> str:
    names = row.fields if (row := _first_row(path)) else {}
    return "silver" if "rulesets" in names else "rules" if glucose.is_header(names) else "stories"


def _form(path: str) -> RuleForm:
    """General, unless the file starts with specific rules alone."""
    if row := _first_row(path):
        general, specific = (glucose.dimensions_of(row.fields, f) for f in get_args(RuleForm))
        if row.text("form").lower() == "specific" or (specific and not general):
            return "specific"
    return "general"


def _counts(stories: Sequence[Story], test: Sequence[Story] | None) -> Summary:
    overlap = {} if test is None else {"also_in_test": len(leaks.shared(stories, test))}
    return {"distinct_stories": len({story.key for story in stories})} | overlap


def _lengths(stories: Sequence[Story]) -> Summary:
    return {
        "sentences_a_story": spread(len(story.sentences) for story in stories),
        "words_a_sentence": words(text for story in stories for text in story.sentences),
    }


def _stories(test: Sequence[Story] | None, path: str) -> Summary:
    reading.require_fits(story_files(path))
    stories = list(read_any(path))
    return {
        "stories": len(stories),
        **_counts(stories, test),
        "with_marked_gaps": sum(bool(story.missing) for story in stories),
        "whole": sum(not story.unknown for story in stories),
        **_lengths(stories),
        "first": story_to_json(stories[0]),
    }


def _rules(test: Sequence[Story] | None, form: RuleForm | None, path: str) -> Summary:
    found = glucose.read_annotations(path, form or _form(path))
    first = found[0]
    return {
        "annotations": len(found),
        **_counts([each.story for each in found], test),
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


def _silver(test: Sequence[Story] | None, form: RuleForm | None, path: str) -> Summary:
    found = list(silver.read_records(path, form or _form(path)))
    sets = [rules for _, by_subject in found for rules in by_subject.values()]
    lengths = {
        "rules_a_set": spread(map(len, sets)),
        "words_a_rule": words(r for s in sets for r in s),
    }
    return {"rule_sets": len(sets)} | _counts([story for story, _ in found], test) | lengths


def check(source: str, kind: str | None, test: str | None, form: RuleForm | None) -> Summary:
    tested = list(read_any(for_split(test, "test"))) if test else None
    kinds = {
        "stories": functools.partial(_stories, tested),
        "rules": functools.partial(_rules, tested, form),
        "silver": functools.partial(_silver, tested, form),
    }
    return inspection.inspect(source, kind, _guess, kinds)
