"""The default recipe: what it learns, and its scan against a Python loop over PyTorch models."""

import dataclasses
import functools
import math
import re

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from references import from_torch, torch_gpt2, torch_log_probs, vocabulary

from coins_jax import layouts
from coins_jax.core.parallel import mesh
from coins_jax.core.text.words import content_word
from coins_jax.data import events
from coins_jax.data.records import Annotation, Story
from coins_jax.decoding.choice import Chooser
from coins_jax.decoding.completion import run_recursion
from coins_jax.decoding.sampling import BRANCHES
from coins_jax.gpt2 import GPT2Config
from coins_jax.inputs.foretelling import Foretelling
from coins_jax.layouts import Limits, unpad
from coins_jax.recursion import Stepper
from coins_jax.settings import Choice

WORDS, LIMITS, CHOICE = vocabulary(), Limits(7, 6, 1, 1, 0), Choice(candidates=4)
SEQUENCER, END = Foretelling(WORDS, LIMITS), WORDS.marks.end
A, B, C = "Ann baked a cake.", "It smelled good.", "Bo ran home."
BAKING = Story("", (A, "It rose.", "She iced it well.", "Bo came by.", "They ate."), (2, 3))


def spelled(examples):
    def spell(tokens):
        return WORDS.tokenizer.decode(tokens.tolist(), skip_special_tokens=True)

    return [(spell(prompt), spell(target)) for example in examples for prompt, target in example]


def test_the_models_learn_these_texts():
    """Stored models depend on them."""
    cause = ["Bo comes >Causes/Enables> They eat"]
    rules = [[["It rises >Causes> Ann ices it"], cause], [["x >Causes> Ann feel(s) proud"], cause]]
    sequencer = Foretelling(WORDS, Limits(32, 32, 1, 1, 0))
    item = sequencer.joint_examples(BAKING, rules)
    first = "Ending: They ate.\nStory: Ann baked a cake. It rose. ... ..."
    second = "Ending: They ate.\nStory: Ann baked a cake. It rose. She iced it well. ..."
    # The second Effect rule does not foretell its sentence, which stands in for it.
    assert spelled(item["rule"]) == [
        ("Ending: They ate.\nStory", ": Ann baked a cake. It rose."),
        (f"{first}\nNext:", " Ann iced it"),
        (f"{first} They ate.\nBecause", " Bo came"),
        (f"{second}\nNext:", " Bo came by"),
        (f"{second} They ate.\nBecause", " Bo came"),
    ]
    (prompt, _), *others = spelled(item["sentence"])
    assert [
        (prompt.replace("iced", "ices").replace("came", "comes"), _),
        others[0],
        *others[2:],
    ] == [
        (f"{first}\nLater: Bo comes\nNext: Ann ices it\nText:", " She iced it well."),
        (f"{first}\nText:", " She iced it well."),
        (f"{second}\nText:", " Bo came by."),
        ("Story:", " " + " ".join(BAKING.sentences)),
    ]
    stories = (
        dataclasses.replace(BAKING, sentences=(name, *BAKING.sentences[1:])) for name in "ABCDEF"
    )
    last = {
        spelled(sequencer.joint_examples(s, rules)["sentence"])[2][0].split("...")[1]
        for s in stories
    }
    assert last == {f"\nNext: Bo came by and Bo {verb}\nText:" for verb in ("comes", "came")}


@pytest.mark.parametrize(
    ("event", "sentence", "want"),
    [
        ("Al takes his keys", "So he took his keys and left.", "Al took his keys"),
        ("Al doesn't want to go", "He didn't want to go, and wanted tea.", "Al didn't want to go"),
        ("Al is excited", "He is very excited!", "Al is excited"),
        ("Al displays a suit", "He put a suit in the window.", "He put a suit in the window"),
    ],
)
def test_an_event_is_retold_in_its_sentences_tense(event, sentence, want):
    assert events.retold(event, sentence) == want


def test_the_annotator_learns_gists_and_peoples_foretelling_rules_need_none():
    sequencer = Foretelling(WORDS, Limits(32, 32, 1, 1, 0))
    rules = ("It rises >Causes> Ann ices it",), ("Ann like(s) yeast >Motivates> It rises",)
    annotation = Annotation(BAKING, 1, *rules)
    (item,) = sequencer.annotator_items([annotation], by_story=True)
    story = "Story: Ann baked a cake. It rose."
    assert spelled(item["annotator"]) == [
        (f"{story}\nNext:", " Ann ices it"),
        (f"{story}\nBecause", " Ann likes yeast"),
        (f"{story}\nIn short:", " It rises"),
    ]
    for request in ((0, 0), (2, 1)):
        assert WORDS.decode(sequencer.silver_question(BAKING, *request).prompt).endswith(
            "rose. In short:"
        )
    assert WORDS.decode(sequencer.silver_question(BAKING, 4, 0).prompt).endswith("ate. Next:")
    assert sequencer.ready_rules([annotation]) == {(BAKING.sentences, 1, 0): [*rules[0]]}


@given(st.text(min_size=1), st.text(), st.integers(0, 1))
def test_a_rule_is_well_formed_and_its_sides_differ(sentence, event, relation):
    for text in (event.replace(">", ""), sentence.replace(">", "").upper().lower()):
        for rule in SEQUENCER.spell(WORDS.encode(text), sentence, relation):
            known, side = events.known_and_open(rule, relation)
            assert rule.count(">") == 2 and side and side != known


@given(st.lists(st.lists(st.integers(0, 1), max_size=5), min_size=1, max_size=6))
def test_a_tree_holds_each_sequence_and_shares_neighbours_starts(sequences):
    padded = layouts.stack([np.array(each, int) for each in sequences])
    is_node, node, last = layouts.tree(padded)
    first = is_node.nonzero()[0]
    for number, each in enumerate(sequences):
        path = np.flatnonzero((first <= number) & (number <= last[is_node]))
        assert (
            padded[is_node][path].tolist() == each
            and path.tolist() == node[number, : len(each)].tolist()
        )
    pairs = zip(sequences, [[], *sequences], strict=False)
    assert is_node.sum() == sum(a[:n] != b[:n] for a, b in pairs for n in range(1, len(a) + 1))


@functools.cache
def torch_models():
    """Random models that end their sequences now and then."""
    models = torch_gpt2(1, scale=0.4), torch_gpt2(2, scale=0.4)
    with torch.no_grad():
        for model in models:
            model.transformer.ln_f.bias[0], model.lm_head.weight[END, 0] = 3, 1.5
    return models


def spread(model, before, prompt, count, limit, written=()):
    """`count` continuations, dealt out by probability until each is alone."""
    if END in written or len(written) == limit:
        return [[token for token in written if token != END]] * count
    values = np.array(torch_log_probs(model, [[*prompt, *written]])[0])
    values[[*SEQUENCER.layout.banned, *WORDS.marks.added, *[END] * (not written)]] = -math.inf
    tokens = np.argsort(-values)[:BRANCHES]
    for token in tokens:
        is_word = any(map(str.isalnum, WORDS.tokenizer.decode([token])))
        values[token] -= 1e4 * (model is torch_models()[0] and not written and not is_word)
        for word in content([token]):
            values[token] -= CHOICE.word_penalty * (
                (word in content(before)) + 3 * (word in content(written))
            )
    tokens = tokens[np.argsort(-values[tokens], kind="stable")]
    edges = np.exp(values[tokens]).cumsum() / np.exp(values[tokens]).sum()
    dealt = [int(tokens[np.searchsorted(edges, n / count, "right")]) for n in range(count)]
    return [
        each
        for token in dict.fromkeys(dealt)
        for each in spread(model, before, prompt, dealt.count(token), limit, (*written, token))
    ]


def in_turn(model, before, prompts, limit):
    found = {p: iter(spread(model, before, p, prompts.count(p), limit)) for p in {*prompts}}
    return [next(found[prompt]) for prompt in prompts]


def tokens(*parts):
    return tuple(
        t for part in parts for t in (WORDS.literal(part) if isinstance(part, str) else part)
    )


def log_probability(model, prompt, target):
    return sum(torch_log_probs(model, [[*prompt, *target[:n]]])[0][t] for n, t in enumerate(target))


def content(tokens):
    texts = (WORDS.tokenizer.decode([token]) for token in tokens)
    words = (content_word(text[1:]) for text in texts if re.fullmatch(" [a-z]+", text))
    return [word for word in words if word]


def new(text, other):
    return sum(word not in content(other) for word in content(text))


def plain_scores(known, slot, after, sentences, told):
    start = tokens([END], "Story:", *known[:slot])

    def log_probabilities(prompt, target):
        steps = enumerate(target)
        return np.array(
            [torch_log_probs(torch_models()[1], [[*prompt, *target[:n]]])[0][t] for n, t in steps]
        )

    endings = [log_probabilities((*start, *each), after).sum() for each in sentences]
    return [
        np.minimum(log_probabilities(start, each) + 1.5, 0).sum()
        + CHOICE.ending_weight * min(ending, np.median(endings) + 6)
        - CHOICE.novelty_weight * max(0, 1 - new(each, tokens(*known)) / 2)
        - CHOICE.novelty_weight * new(event, each) / max(1, len(content(event)))
        for each, ending, event in zip(sentences, endings, told, strict=True)
    ]


def plain_steps(story, forced):
    (rule_model, sentence_model), count = torch_models(), CHOICE.candidates
    known = [WORDS.encode(text).tolist() for text in story.sentences]
    for step, slot in enumerate(story.missing):
        size = next((n for n, text in enumerate(known[slot:]) if text), len(known) - slot)
        rest = [text or " ..." for text in known[slot + size :]]
        context = tokens(
            [END], *["Ending:", *rest, "\n"] * bool(rest), "Story:", *known[:slot], *[" ..."] * size
        )
        start = WORDS.encode(dict(story.starts).get(slot, "")).tolist()
        before = tokens(*known[:slot])
        forward = tokens(context, "\nNext:", start)
        backward = tokens(context, *rest[:1], "\nBecause", start * (size == 1))

        def propose(prompt, lanes, start=start, before=before):
            return [
                (start + each)[: LIMITS.rules]
                for each in spread(rule_model, before, prompt, lanes, LIMITS.rules)
            ]

        effect, cause = (
            texts and WORDS.encode(texts[0]).tolist()
            for texts in (forced[step] if forced else (None, None))
        )
        if effect == cause == []:
            pairs = [([], [])] * count
        elif effect and size > 1:
            pairs = [(effect, propose(backward, 1, [])[0])] * count
        elif effect or cause:
            pairs = [(effect or cause,) * 2] * count
        elif not rest:
            pairs = [(each, []) for each in propose(forward, count)]
        elif not slot:
            pairs = [([], each) for each in propose(backward, count)]
        elif size == 1:
            pairs = [(each, each) for p in (forward, backward) for each in propose(p, count // 2)]
        else:
            effects = propose(forward, count - 1)
            pairs = [(each, propose(backward, 1, [])[0]) for each in (*effects, effects[0])]

        prompts = []
        for first, second in pairs:
            later = ["\nLater:", second] * (size > 1 and second not in ([], first))
            event = first if size > 1 else first or second
            prompts.append(
                tokens(context, *later, *["\nNext:", event] * bool(event), "\nText:", start)
            )
        sentences = [
            (start + each)[: LIMITS.sentence]
            for each in in_turn(sentence_model, before, prompts, LIMITS.sentence)
        ]
        told = [first + second * (size == 1) for first, second in pairs]
        scores = plain_scores(known, slot, tokens(*rest[:1]), sentences, told)
        known[slot], (first, second) = sentences[np.argmax(scores)], pairs[np.argmax(scores)]
        yield [first * bool(slot), second * bool(rest)], known[slot]


def story(*sentences, **options):
    return Story(
        "", sentences, tuple(at for at, text in enumerate(sentences) if not text), **options
    )


CASES = {
    "a middle": (story(A, B, "", "", C), ()),
    "an ending": (story(A, B, C, ""), ()),
    "an opening": (story("", "", B), ()),
    "several gaps": (story(C, "", A, "", "", B, ""), ()),
    "a user's effects": (story(A, "", "", C), [(["a cake"], None), (["Bo ran"], None)]),
    "a user's causes": (story(A, "", "", C), [(None, ["a cake"]), (None, ["Bo ran"])]),
    "no rules": (story(B, "", "", A), [([], [])] * 2),
    "first words": (story(A, "", "", C, starts=[(1, "Bo"), (2, "It smelled")]), ()),
}


def recurse(cases):
    models = [GPT2Config.for_decoding(*from_torch(model)) for model in torch_models()]
    stepper = Stepper(WORDS.marks, LIMITS, chooser=Chooser(SEQUENCER.layout, LIMITS, CHOICE))
    stories, forced = zip(*cases, strict=True)
    steps = run_recursion(
        *models, SEQUENCER, stories, rows=len(CASES), forced=forced, stepper=stepper
    )
    return [
        [
            ([unpad(each).tolist() for each in rules], unpad(sentence).tolist())
            for rules, sentence in zip(*row, strict=True)
        ][: len(case.missing)]
        for case, *row in zip(stories, steps.rules, steps.sentences, strict=True)
    ]


@pytest.fixture(scope="module")
def together():
    return dict(zip(CASES, recurse(CASES.values()), strict=True))


@pytest.mark.parametrize("case", CASES)
def test_the_scan_matches_a_plain_loop(together, case):
    assert together[case] == list(plain_steps(*CASES[case]))


def test_the_fixture_reaches_both_ways_of_stopping(together):
    lengths = {len(sentence) for steps in together.values() for _, sentence in steps}
    assert min(lengths) < max(lengths) == LIMITS.sentence


def test_an_accelerator_writes_the_same(together):
    with mesh.target("tpu"):
        assert recurse(CASES.values()) == list(together.values())


def test_neither_neighbours_nor_gold_change_a_story(together):
    def with_gold(story):
        return dataclasses.replace(story, sentences=tuple(text or B for text in story.sentences))

    cases = [(with_gold(story), forced) for story, forced in CASES.values()]
    assert recurse(cases[:0:-1]) == list(together.values())[:0:-1]
