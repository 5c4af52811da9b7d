"""Silver rules on disk: a JSON line for each story, with rule sets about its sentences."""

from collections.abc import Iterator
from typing import Any

from coins_jax.core.errors import UserError
from coins_jax.core.io import reading, tables
from coins_jax.core.io.tables import Row
from coins_jax.core.text.sentences import clean
from coins_jax.data.records import RELATIONS, RuleForm, Story

# Rules by the slot of the sentence that they concern and the index of their relation.
RuleSets = dict[tuple[int, int], list[str]]


def to_record(story: Story, form: RuleForm, sets: RuleSets) -> dict[str, Any]:
    entries = [
        {"sentence": slot + 1, "relation": RELATIONS[relation], "rules": rules}
        for (slot, relation), rules in sets.items()
    ]
    return {"id": story.id, "story": list(story.sentences), "form": form, "rule_sets": entries}


def read_silver(path: str, form: RuleForm) -> dict[str, RuleSets]:
    """The rule sets of each story, by the story's key."""
    found: dict[str, RuleSets] = {}
    for story, sets in read_records(path, form):
        found[story.key] = {**found.get(story.key, {}), **sets}
    return found


def read_records(path: str, form: RuleForm) -> Iterator[tuple[Story, RuleSets]]:
    for file in reading.data_files(path):
        for row in tables.json_rows(reading.read_lines(file)):
            reading.read_as(row.line, "JSON lines")
            yield from_record(row, form)


def from_record(row: Row, form: RuleForm) -> tuple[Story, RuleSets]:
    line, record = row
    try:
        story = Story("", tuple(map(clean, _texts(record["story"]))), where=line.where)
        sets = {_subject(entry): _texts(entry["rules"]) for entry in record["rulesets"]}
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(
            f'{line.where}: not silver rules; give "story" (a list of sentences) and '
            '"rule_sets", each with "sentence" (from 1), "relation" (effect or cause) '
            'and "rules" (a list)'
        ) from error
    if record.get("form", form) != form:
        raise UserError(
            f"{line.where}: these rules are {record['form']}, but rules={form}; "
            f"set --config.rules={record['form']}"
        )
    return story, sets


def _subject(entry: dict[str, Any]) -> tuple[int, int]:
    return int(str(entry["sentence"]).removesuffix(".0")) - 1, RELATIONS.index(
        str(entry["relation"]).strip().lower()
    )


def _texts(value: Any) -> list[str]:
    if not isinstance(value, list) or not all(isinstance(text, str) for text in value):
        raise TypeError("not a list of strings")
    return value
