"""What raters are shown and asked, from systems' completions."""

import random
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from etils.epath import Path

from coins_jax.core.errors import UserError
from coins_jax.core.io import reading, tables
from coins_jax.core.workflow.stages import PREDICTIONS
from coins_jax.data.records import RELATIONS, Story


class Question(NamedTuple):
    columns: tuple[str, ...]
    answers: tuple[str, ...]
    instructions: str


_MARKED = "The sentences in [[double brackets]] were written by a program; the others were given."
QUESTIONS = {
    "grammaticality": Question(
        ("text A", "text B"),
        ("A", "B", "tie"),
        "Which text is in more fluent, readable and standard English? Judge the language alone, "
        "not whether what it says is likely.",
    ),
    "coherence": Question(
        ("story A", "story B"),
        ("A", "B", "tie"),
        f"{_MARKED} In which story do the written sentences fit better, in cause and in time, with "
        "each other, with the beginning and with the ending? Ignore faults of grammar.",
    ),
    "relevance": Question(
        ("story", "sentence", "asks for", "rule"),
        ("yes", "no"),
        "Each rule is meant to give a cause or an effect of one sentence of a story that has a gap "
        "at [...]. Someone_A and Something_A stand for any person and thing. Answer yes only if "
        "the rule states such a cause or effect that the story leaves unsaid, and also helps to "
        "explain the story.",
    ),
    "contradiction": Question(
        ("story",),
        ("yes", "no"),
        f"{_MARKED} Does anything in the written sentences contradict the given ones?",
    ),
}


class Item(NamedTuple):
    question: str
    # What the answers are counted under.
    group: str
    story: str
    cells: tuple[str, ...]
    # Of a pair: whether the first system is on side B.
    is_swapped: bool = False


class Completed(NamedTuple):
    story: Story
    # For each missing sentence, its Effect rules and its Cause rules.
    rules: list[list[list[str]]]

    @property
    def marked(self) -> str:
        sentences = enumerate(self.story.sentences)
        return " ".join(f"[[{s}]]" if slot in self.story.missing else s for slot, s in sentences)


def read_completions(path: Path) -> dict[str, Completed]:
    """By the given sentences, so that the same story is found in every system's file."""
    (file,), found = reading.data_files(str(path / PREDICTIONS if path.is_dir() else path)), {}
    for line, record in tables.json_rows(reading.read_lines(file)):
        try:
            missing = tuple(int(step["position"]) - 1 for step in record["steps"])
            story = Story(str(record["id"]), tuple(map(str.strip, record["story"])), missing)
            rules = [[list(map(str.strip, s[kind])) for kind in RELATIONS] for s in record["steps"]]
            found[repr((story.without_gold().key, missing, len(story.gold)))] = Completed(
                story, rules
            )
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise UserError(
                f"{line.where}: no completion; give the output of `complete`"
            ) from error
    return found


def draw(
    kind: str, systems: Mapping[str, Mapping[str, Completed]], count: int, rng: random.Random
) -> list[Item]:
    """The items about `count` of the stories that all systems completed."""
    common = sorted(set.intersection(*map(set, systems.values())))
    if not 0 < count <= len(common):
        raise UserError(
            f"cannot draw {count} of the {len(common)} stories that all predictions share; "
            "complete the same stories with each system, or lower --stories"
        )
    if kind == "pairwise" and len(systems) < 2:
        raise UserError("--kind=pairwise needs two or more --predictions; name another")
    items: list[Item] = []
    for key in rng.sample(common, count):
        written = {name: completions[key] for name, completions in systems.items()}
        if kind == "pairwise":
            items += _pairs(written, rng)
        elif kind == "relevance":
            items += (item for name, each in written.items() for item in _rules(name, each))
        else:
            items += (
                Item(kind, name, each.story.id, (each.marked,)) for name, each in written.items()
            )
    if not items:
        raise UserError("these predictions hold no rules; name those of method=coins")
    return items


def _pairs(written: Mapping[str, Completed], rng: random.Random) -> Iterator[Item]:
    (first, ours), *others = written.items()
    for name, theirs in others:
        sides: dict[str, Sequence[str]] = {
            "grammaticality": [" ".join(each.story.gold) for each in (ours, theirs)],
            # Files may spell the given sentences differently, which would tell the systems apart.
            "coherence": [ours.marked, _in_story_of(ours, theirs).marked],
        }
        for question, texts in sides.items():
            is_swapped = rng.random() < 0.5
            cells = tuple(texts[::-1] if is_swapped else texts)
            yield Item(question, f"{first} against {name}", ours.story.id, cells, is_swapped)


def _in_story_of(host: Completed, guest: Completed) -> Completed:
    sentences = list(host.story.sentences)
    for slot in host.story.missing:
        sentences[slot] = guest.story.sentences[slot]
    return Completed(Story(host.story.id, tuple(sentences), host.story.missing), [])


def _rules(name: str, completed: Completed) -> Iterator[Item]:
    story = completed.story
    for slot, sets in zip(story.missing, completed.rules, strict=True):
        # The story as this step saw it.
        open_slots = [each for each in story.missing if each >= slot]
        shown = [" [...]" if at in open_slots else f" {s}" for at, s in enumerate(story.sentences)]
        after = (
            text for at, text in enumerate(story.sentences) if at > slot and at not in open_slots
        )
        subjects = story.sentences[slot - 1], next(after, "")
        for relation, subject, rules in zip(RELATIONS, subjects, sets, strict=True):
            for rule in dict.fromkeys(rules):
                cells = "".join(shown).strip(), subject, relation, rule
                yield Item("relevance", f"{name}, {relation}", story.id, cells)
