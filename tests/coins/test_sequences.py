import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from references import vocabulary

from coins_jax import packing
from coins_jax.core.errors import UserError
from coins_jax.data.records import Annotation, Story
from coins_jax.data.stories import with_task_gap
from coins_jax.decoding import rules
from coins_jax.inputs.sequences import Sequencer
from coins_jax.layouts import Limits

WORDS = vocabulary()
SEQUENCER = Sequencer(WORDS, Limits(sentence=32, rules=128, beam=5, rule_beam=0, repeat_penalty=0))
BAKING = Story("", ("Ann baked.", "It rose.", "She iced it.", "Bo came.", "They ate."))
RAIN = Story("", ("It rained.", "Cy ran.", "He slipped.", "He fell.", "He got wet."))
SILVER = {(1, 0): ["e2 a", "e2 b"], (2, 0): ["e3"], (3, 0): ["e4"], (4, 1): ["c5"]}


def spelled(examples):
    def spell(tokens):
        return WORDS.tokenizer.decode(tokens.tolist(), skip_special_tokens=False)

    return {
        name: [f"{spell(prompt)} ->{spell(target)}" for each in part for prompt, target in each]
        for name, part in examples.items()
    }


def joint(story):
    return spelled(SEQUENCER.joint_examples(story, rules.by_step(SEQUENCER, story, SILVER)))


def test_training_text_equals_the_expected_file():
    annotation = Annotation(RAIN, 2, ("e",), ("c",))
    got = {
        "annotation": spelled(*SEQUENCER.annotator_items([annotation], by_story=False)),
        "nsc": joint(with_task_gap(BAKING, "nsc")),
        "seg": joint(with_task_gap(RAIN, "seg")),
    }
    assert got == json.loads(Path(__file__).with_name("expected_sequences.json").read_text())


def test_a_story_is_read_once_for_all_its_annotations():
    annotations = [
        Annotation(RAIN, 2, ("e",), ("c",)),
        Annotation(BAKING, 0, ("f",), ()),
        Annotation(RAIN, 3, (), ("d",)),
    ]
    first, other, second = SEQUENCER.annotator_items(annotations, by_story=False)
    both, alone = SEQUENCER.annotator_items(annotations, by_story=True)
    assert spelled(both)["annotator"] == spelled(first)["annotator"] + spelled(second)["annotator"]
    assert spelled(alone) == spelled(other)

    def tokens(item):
        return packing.size(*item["annotator"]).tokens

    story = len(SEQUENCER.context(SEQUENCER.view(RAIN, ())))
    assert tokens(first) + tokens(second) - tokens(both) >= story


def test_silver_rules_needed_by_each_task():
    assert rules.needed(SEQUENCER, with_task_gap(BAKING, "nsc")) == [(1, 0), (2, 0), (4, 1)]
    assert rules.needed(SEQUENCER, with_task_gap(BAKING, "seg")) == [(3, 0)]


def test_rule_sets_are_cut_after_a_whole_rule_unless_the_first_is_too_long():
    texts = ["Ann baked", "a cake", "It smelled good"]
    two = len(WORDS.join_rules(texts[:2]))

    def cut(limit):
        return Sequencer(WORDS, Limits(32, limit, 5, 0, 0)).rule_set(texts, 0)

    assert WORDS.decode_rules(cut(128)) == texts
    assert WORDS.decode_rules(cut(two)) == texts[:2]
    assert WORDS.decode_rules(cut(two - 1)) == texts[:1]
    assert cut(1).tolist() == WORDS.encode(texts[0])[:1].tolist()


@given(st.lists(st.text() | st.sampled_from(["[SEP]", "[RULE]", "<|endoftext|>"])))
def test_any_text_survives_and_never_becomes_a_marker(parts):
    text = " ".join(" ".join(parts).split())
    tokens = WORDS.encode(text)
    assert WORDS.decode(tokens) == text
    assert not {WORDS.marks.end, *WORDS.marks.added} & set(tokens.tolist())


def test_the_window_check_is_exact():
    """At the limits the longest sequence has 423 tokens, of which the last is never an input."""
    full = "~" * 31
    assert len(WORDS.encode(full)) == 32
    story = Story("", (full,) * 5, (2, 3), where="long.txt:7")
    longest = SEQUENCER.joint_examples(story, [[["~" * 200]] * 2] * 2)["sentence"][-1][0]
    assert len(longest.prompt) + len(longest.target) - 1 == 422
    SEQUENCER.check_window(story, 422, rules=True)
    with pytest.raises(UserError, match=r"long\.txt:7: .* 422 tokens, .* window is 421"):
        SEQUENCER.check_window(story, 421, rules=True)
