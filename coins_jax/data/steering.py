"""The rules that a user gives for a story's steps, from a file, flags or a call."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

from coins_jax.core.errors import UserError
from coins_jax.core.io.reading import Line, parse_json
from coins_jax.core.text.sentences import clean
from coins_jax.data.records import RELATIONS, Relation, Steering, Story

# One rule or several, by the position of the sentence that they lead to, counted from 1.
RulesByPosition = Mapping[int, str | Sequence[str]]


def _steering(where: str, position: Any, relation: Relation, rules: Any) -> Steering:
    texts = [rules] if isinstance(rules, str) else rules
    if not re.fullmatch("[0-9]{1,6}", str(position)):
        raise UserError(f"{where}: {position!r:.40} is no position; count the sentences from 1")
    if not isinstance(texts, Sequence) or not all(isinstance(text, str) for text in texts):
        raise UserError(f"{where}: {rules!r:.40} is no rule; give a text or a list of texts")
    return Steering(int(position) - 1, relation, tuple(filter(None, map(clean, texts))))


def steer(story: Story, effect: RulesByPosition | None, cause: RulesByPosition | None) -> Story:
    """The story with these rules too. They replace any of its own for the same step."""
    given = []
    for relation, by_position in zip(RELATIONS, (effect or {}, cause or {}), strict=True):
        if not isinstance(by_position, Mapping):
            raise UserError(f'give {relation} by position, as {relation}={{3: ["A >Causes> B"]}}')
        given += [_steering(story.where, at, relation, rules) for at, rules in by_position.items()]
    return dataclasses.replace(story, steering=(*story.steering, *given))


def from_entries(line: Line, entries: Any) -> tuple[Steering, ...]:
    """From the key `rules` of a story, whose entries are like the `steps` of a completion."""
    found, where = [], line.where
    if isinstance(entries, str) and entries.lstrip().startswith(("[", "{")):
        entries = parse_json(line._replace(text=entries))
    for entry in entries if isinstance(entries, list) else [entries]:
        fields = {str(k).lower(): v for k, v in entry.items()} if isinstance(entry, Mapping) else {}
        relations = [relation for relation in RELATIONS if fields.get(relation) is not None]
        if "position" not in fields or not relations:
            raise UserError(
                f'{where}: cannot read "rules"; give a list such as '
                '[{"position": 3, "effect": ["A >Causes> B"]}], with effect, cause or both'
            )
        found += [_steering(where, fields["position"], each, fields[each]) for each in relations]
    if len({each[:2] for each in found}) < len(found):
        raise UserError(f'{where}: "rules" names a position twice; put its rules in one list')
    return tuple(found)
