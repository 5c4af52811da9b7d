"""The rules and first words that a user gives for a story's steps, from a file, flags or a call."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

from coins_jax.core.errors import UserError
from coins_jax.core.io.reading import Line, parse_json
from coins_jax.core.text.sentences import clean, ends_sentence
from coins_jax.data.records import RELATIONS, Relation, Steering, Story

# One rule or several, by the position of the sentence that they lead to, counted from 1.
RulesByPosition = Mapping[int, str | Sequence[str]]


def _slot(where: str, position: Any) -> int:
    if not re.fullmatch("[0-9]{1,6}", str(position)):
        raise UserError(f"{where}: {position!r:.40} is no position; count the sentences from 1")
    return int(position) - 1


def _start(where: str, position: Any, words: Any) -> tuple[int, str]:
    if not isinstance(words, str) or ends_sentence(clean(words)):
        raise UserError(
            f"{where}: {words!r:.40} is no start of a sentence; give its first words as text, "
            "or put a whole sentence into the story"
        )
    return _slot(where, position), clean(words)


def _steering(where: str, position: Any, relation: Relation, rules: Any) -> Steering:
    slot, texts = _slot(where, position), [rules] if isinstance(rules, str) else rules
    if not isinstance(texts, Sequence) or not all(isinstance(text, str) for text in texts):
        raise UserError(f"{where}: {rules!r:.40} is no rule; give a text or a list of texts")
    return Steering(slot, relation, tuple(filter(None, map(clean, texts))))


def steer(
    story: Story,
    effect: RulesByPosition | None,
    cause: RulesByPosition | None,
    start: Mapping[int, str] | None = None,
) -> Story:
    """The story with these rules and words too. They replace any of its own for the same step."""
    if not isinstance(start := start or {}, Mapping):
        raise UserError('give start by position, as start={3: "Then she"}')
    starts = (*story.starts, *(_start(story.where, *each) for each in start.items()))
    given = []
    for relation, by_position in zip(RELATIONS, (effect or {}, cause or {}), strict=True):
        if not isinstance(by_position, Mapping):
            raise UserError(f'give {relation} by position, as {relation}={{3: ["A >Causes> B"]}}')
        given += [_steering(story.where, at, relation, rules) for at, rules in by_position.items()]
    return dataclasses.replace(story, steering=(*story.steering, *given), starts=starts)


def with_entries(story: Story, line: Line, entries: Any) -> Story:
    """From the key `rules` of a story, whose entries are like the `steps` of a completion."""
    found, starts, where = [], [], line.where
    if isinstance(entries, str) and entries.lstrip().startswith(("[", "{")):
        entries = parse_json(line._replace(text=entries))
    for entry in entries if isinstance(entries, list) else [entries]:
        fields = {str(k).lower(): v for k, v in entry.items()} if isinstance(entry, Mapping) else {}
        relations = [relation for relation in RELATIONS if fields.get(relation) is not None]
        if "position" not in fields or not (relations or "start" in fields):
            raise UserError(
                f'{where}: cannot read "rules"; give a list such as '
                '[{"position": 3, "effect": ["A >Causes> B"]}], with effect, cause or start'
            )
        found += [_steering(where, fields["position"], each, fields[each]) for each in relations]
        if fields.get("start") is not None:
            starts.append(_start(where, fields["position"], fields["start"]))
    if len({each[:2] for each in found}) < len(found) or len(dict(starts)) < len(starts):
        raise UserError(f'{where}: "rules" names a position twice; put its rules in one list')
    return dataclasses.replace(story, steering=tuple(found), starts=tuple(starts))
