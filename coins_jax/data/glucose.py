"""GLUCOSE's rules (Mostafazadeh et al., 2020), from its published layouts or a user's own."""

import collections
import functools
import logging
from collections.abc import Collection, Iterator
from typing import get_args

from coins_jax.core.errors import UserError
from coins_jax.core.io import reading, tables
from coins_jax.core.io.prose import sentences_of
from coins_jax.core.io.reading import Line, Path
from coins_jax.core.io.tables import Row
from coins_jax.core.text.rules import CONNECTIVE, NO_RULE
from coins_jax.core.text.sentences import Break, clean, split_into, split_sentences
from coins_jax.data import silver
from coins_jax.data.records import Annotation, RuleForm, Story

_CAUSE_DIMENSIONS = range(1, 6)
_EFFECT_DIMENSIONS = range(6, 11)
_STORY_LENGTH = 5
_SEPARATOR = "****"
_COLUMNS = (
    "story, sentence, effect and cause, or GLUCOSE's story, selected_sentence and 1_generalNL…"
)

# A story, the slot of its selected sentence, and what tells one annotator of it from another.
_Key = tuple[Story, int, str]

_log = logging.getLogger(__name__)


def read_annotations(path: str, form: RuleForm) -> list[Annotation]:
    """One annotation for each annotator of each sentence, from a GLUCOSE file or folder."""
    rule_sets: dict[_Key, list[tuple[int, str]]] = collections.defaultdict(list)
    malformed: list[str] = []
    files = reading.data_files(path)
    reading.require_fits(files)
    without_rules = set(files)
    for file in files:
        for line, key, dimension, rule in _read_rules(file, form):
            without_rules.discard(file)
            if len(CONNECTIVE.findall(rule)) == 1 and _SEPARATOR not in rule:
                rule_sets[key].append((dimension, rule))
            else:
                malformed.append(line.where)
    if not rule_sets:
        raise UserError(
            f"{malformed[0] if malformed else path}: holds no rules; name a file whose effect, "
            f"cause or N_{form}NL cells read like 'A >Causes/Enables> B'"
        )
    for file in sorted(without_rules):
        _log.warning("%s: passed over, as it holds no rules", file)
    if malformed:
        _log.warning(
            "%s: skipped %d rule(s) without exactly one connective, the first at %s",
            path,
            len(malformed),
            malformed[0],
        )
    return [
        Annotation(story, slot, _pick(rules, _EFFECT_DIMENSIONS), _pick(rules, _CAUSE_DIMENSIONS))
        for (story, slot, _), rules in rule_sets.items()
    ]


def _pick(rules: list[tuple[int, str]], dimensions: range) -> tuple[str, ...]:
    ordered = sorted(rules, key=lambda each: each[0])
    return tuple(rule for dimension, rule in ordered if dimension in dimensions)


def is_header(names: Collection[str]) -> bool:
    is_own = "sentence" in names and ("effect" in names or "cause" in names)
    return "story" in names and (is_own or "selectedsentence" in names)


def _own_rules(row: Row, form: RuleForm) -> Iterator[tuple[Line, _Key, int, str]]:
    """A row names its sentence by number or text. A cell has a rule on each line, or a list."""
    sentences = tuple(row.items("story") or sentences_of(row.text("story")))
    sentence = row.text("sentence").removesuffix(".0")
    numbers = [str(number) for number in range(1, len(sentences) + 1)]
    if sentence not in (names := numbers if sentence.isdecimal() else sentences):
        raise UserError(
            f"{row.where}: the story has no sentence {sentence[:50]!r}; "
            f"copy one exactly, or give its number from 1 to {len(sentences)}"
        )
    if (theirs := (row.text("form") or form).lower()) not in get_args(RuleForm):
        raise UserError(f"{row.where}: the form is {theirs[:20]!r}; write general or specific")
    story = Story(row.text("id") or row.line.name, sentences, where=row.where)
    for relation, dimensions in (("effect", _EFFECT_DIMENSIONS), ("cause", _CAUSE_DIMENSIONS)):
        if (rules := row.items(relation)) is None:
            rules = list(map(clean, str(row.raw(relation)).splitlines())) * bool(row.text(relation))
        for rule in filter(None, rules if theirs == form else ()):
            yield row.line, (story, names.index(sentence), row.where), dimensions[0], rule


def _silver_rules(row: Row, form: RuleForm) -> Iterator[tuple[Line, _Key, int, str]]:
    story, sets = silver.from_record(row, form)
    for (slot, relation), rules in sets.items():
        if slot not in range(len(story.sentences)):
            raise UserError(f"{row.where}: the story has no sentence {slot + 1}; count from 1")
        dimension = (_EFFECT_DIMENSIONS, _CAUSE_DIMENSIONS)[relation][0]
        yield from ((row.line, (story, slot, row.where), dimension, clean(r)) for r in rules)


def dimensions_of(names: Collection[str], form: RuleForm) -> dict[int, str]:
    """GLUCOSE's columns of this form, by their dimension."""
    columns = {n: f"{n}{form}nl" for n in (*_CAUSE_DIMENSIONS, *_EFFECT_DIMENSIONS)}
    return {dimension: name for dimension, name in columns.items() if name in names}


def _read_rules(file: Path, form: RuleForm) -> Iterator[tuple[Line, _Key, int, str]]:
    for row in tables.read_named(file, is_header, _COLUMNS):
        if "rulesets" in row.fields:
            yield from _silver_rules(row, form)
            continue
        if is_header(row.fields) and "selectedsentence" not in row.fields:
            yield from _own_rules(row, form)
            continue
        if not (is_header(row.fields) and (columns := dimensions_of(row.fields, form))):
            others = [each for each in get_args(RuleForm) if dimensions_of(row.fields, each)]
            remedy = f"set --config.rules={others[0]}" if others else f"give the columns {_COLUMNS}"
            raise UserError(f"{row.where}: no {form} rules; {remedy}")
        story, slot = _selected(row)
        # Only where each dimension has its own file do an annotator's rules span rows.
        worker = row.text("assignmentid") or row.text("workerid")
        annotator = worker if len(columns) == 1 and worker else row.where
        workers = row.text("workerids").count(_SEPARATOR) + 1
        for dimension, column in columns.items():
            for position, rule in enumerate(_references(row.text(column), workers)):
                if rule.lower() not in NO_RULE:
                    yield row.line, (story, slot, f"{annotator}/{position}"), dimension, rule


def _references(cell: str, workers: int) -> list[str]:
    """Each worker's rule. A cell that cannot be shared out stays whole, to count as malformed."""
    rules = [clean(rule) for rule in cell.split(_SEPARATOR)]
    if len(rules) > workers:
        rules = [rule for rule in rules if rule]
    return rules if len(rules) == workers else [clean(cell)]


def _selected(row: Row) -> tuple[Story, int]:
    """A row's story and the slot of its selected sentence."""
    name, _, index = (row.text("uniqueid") or row.text("experimentid")).partition("__")
    name = row.text("storyid") or name or row.line.name
    index = (row.text("selectedsentenceindex") or index).removesuffix(".0")
    selected = row.text("selectedsentence")
    splits = _splits_around(_SEPARATOR.join(row.items("story") or [row.text("story")]), selected)
    if not splits:
        raise UserError(
            f"{row.where}: the selected sentence {selected[:50]!r} is not in the story; "
            "copy it from there exactly"
        )
    # The index matters only when a story repeats the sentence.
    sentences, slot = next((split for split in splits if str(split[1]) == index), splits[0])
    return Story(name, sentences, where=row.where), slot


@functools.lru_cache(maxsize=2**15)
def _splits_around(story: str, selected: str) -> list[tuple[tuple[str, ...], int]]:
    """The story's sentences and a slot, for each place at which `selected` can be one of them."""
    sentences = _split(story)
    if selected in sentences:
        return [(sentences, slot) for slot, text in enumerate(sentences) if text == selected]
    before, found, after = f" {' '.join(sentences)} ".partition(f" {selected} ")
    if not found:
        return []
    start = split_sentences(before)
    end = split_into(after, _STORY_LENGTH - 1 - len(start), Break.POSSIBLE)
    return [((*start, selected, *end), len(start))]


@functools.lru_cache(maxsize=2**13)
def _split(story: str) -> tuple[str, ...]:
    if _SEPARATOR in story:
        return tuple(filter(None, map(clean, story.split(_SEPARATOR))))
    return tuple(split_into(story, _STORY_LENGTH, Break.CAPITAL))
