"""What raters are shown and asked, from systems' completions."""

import itertools
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from coins_jax.core.errors import UserError
from coins_jax.data.records import Story
from coins_jax.evaluation.completions import Completed, read_completed


class Question(NamedTuple):
    columns: tuple[str, ...]
    answers: tuple[str, ...]
    instructions: str
    # Whether a model may answer too, so that the sheet has to say who did.
    asks_who: bool = False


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
    "reading": Question(
        ("story A", "story B"),
        ("A", "B", "tie"),
        f"{_MARKED} Which story would you rather read? A good one makes sense as a whole, leads to "
        "its ending and says nothing twice.",
        asks_who=True,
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
# The questions of each kind of study that sets two systems side by side.
PAIRED = {"pairwise": ("grammaticality", "coherence"), "side_by_side": ("reading",)}


class Item(NamedTuple):
    question: str
    # What the answers are counted under.
    group: str
    story: str
    cells: tuple[str, ...]
    # Of a pair: whether the first system is on side B.
    is_swapped: bool = False


def read_completions(path: str) -> dict[str, Completed]:
    """By the given sentences, so that the same story is found in every system's file."""
    return {each.prompt: each for each in read_completed(path)}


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
    if kind in PAIRED and len(systems) < 2:
        raise UserError(f"--kind={kind} needs two or more --predictions; name another")
    items: list[Item] = []
    for key in rng.sample(common, count):
        written = {name: completions[key] for name, completions in systems.items()}
        if kind in PAIRED:
            items += _pairs(PAIRED[kind], written, rng)
        elif kind == "relevance":
            items += (item for name, each in written.items() for item in _rules(name, each))
        else:
            items += (
                Item(kind, name, each.story.id, (each.marked,)) for name, each in written.items()
            )
    if not items:
        raise UserError("these predictions hold no rules; name those of method=coins")
    return items


def _pairs(
    questions: Sequence[str], written: Mapping[str, Completed], rng: random.Random
) -> Iterator[Item]:
    (first, ours), *others = written.items()
    for (name, theirs), question in itertools.product(others, questions):
        # Files may spell the given sentences differently, which would tell the systems apart.
        texts = [ours.marked, _in_story_of(ours, theirs).marked]
        if question == "grammaticality":
            texts = [" ".join(each.story.gold) for each in (ours, theirs)]
        is_swapped = rng.random() < 0.5
        cells = tuple(texts[::-1] if is_swapped else texts)
        yield Item(question, f"{first} against {name}", ours.story.id, cells, is_swapped)


def _in_story_of(host: Completed, guest: Completed) -> Completed:
    sentences = list(host.story.sentences)
    for slot in host.story.missing:
        sentences[slot] = guest.story.sentences[slot]
    return Completed(Story(host.story.id, tuple(sentences), host.story.missing))


def _rules(name: str, completed: Completed) -> Iterator[Item]:
    story = completed.story
    for slot, relation, rules, _ in completed.rules:
        # The story as this step saw it.
        open_slots = [each for each in story.missing if each >= slot]
        shown = [" [...]" if at in open_slots else f" {s}" for at, s in enumerate(story.sentences)]
        after = (
            text for at, text in enumerate(story.sentences) if at > slot and at not in open_slots
        )
        subject = story.sentences[slot - 1] if relation == "effect" else next(after, "")
        for rule in dict.fromkeys(rules):
            cells = "".join(shown).strip(), subject, relation, rule
            yield Item("relevance", f"{name}, {relation}", story.id, cells)
