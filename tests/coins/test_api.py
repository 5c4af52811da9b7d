"""The Python interface to COINS, and the commands that do the same."""

import dataclasses
import json
import subprocess
import sys

import jax
import numpy as np
import pytest
from runs import read

import coins_jax
from coins_jax import UserError, layouts, methods
from coins_jax.api import Model
from coins_jax.cli import main
from coins_jax.core import config_files, configs
from coins_jax.core.config_files import read_config
from coins_jax.core.workflow.selfcheck import large_random_params
from coins_jax.data.records import Story
from coins_jax.data.silver import read_silver
from coins_jax.data.splits import SAMPLE, History, build_corpus
from coins_jax.evaluation.likelihood import likelihoods
from coins_jax.recursion import write
from coins_jax.settings import Settings

STORY = "Ann baked a cake. It smelled good. [MASK] Everyone asked for more."
LONG = "Bo woke. [MASK:1] He ran. Mr. Smith paid 3.50 for it. [MASK:2] They laughed."
RULE = "Someone_A bakes >Causes> Someone_A is proud"


@pytest.fixture(scope="module")
def workdir(tiny_run):
    return tiny_run("coins").workdir


def loaded(workdir, recipe):
    """With weights whose output depends on the input, as the tiny run's hardly does."""
    run = methods.load(workdir, batch_size=4)
    settings = dataclasses.replace(run.settings, recipe=recipe)
    model = Model(methods.create(workdir, settings, run.backbones.config, run.vocabulary))
    model.params = jax.tree.map(
        np.asarray, large_random_params(model.method.backbones.config.shapes)
    )
    model.method.models = (model.method.backbones.config.for_decoding(model.params),) * 2
    return model


@pytest.fixture(scope="module")
def model(workdir):
    return loaded(workdir, "foretell")


@pytest.fixture(scope="module")
def published(workdir):
    return loaded(workdir, "paper")


def command(capsys, *flags):
    status, (out, err) = main(list(map(str, flags))), capsys.readouterr()
    assert status == 0, err
    return [json.loads(line) for line in out.splitlines()]


def test_importing_does_nothing():
    code = (
        "import logging, os, sys; before = dict(os.environ); import coins_jax, erec_jax;"
        "assert 'jax' not in sys.modules;"
        "import coins_jax.api, erec_jax.api, jax._src.xla_bridge as x;"
        "assert not x.backends_are_initialized() and not logging.getLogger('coins_jax').handlers;"
        "assert all(os.environ.get(k) == before.get(k) for k in ('XLA_FLAGS', 'HF_HUB_VERBOSITY'))"
    )
    done = subprocess.run([sys.executable, "-c", code, "--no_such_flag"], capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")


def test_one_story_or_many_in_any_form(model):
    sentences = ["Ann baked a cake.", "It smelled good.", None, "", "Everyone asked for more."]
    one, long, same = model.complete(iter([STORY, LONG, {"ID": 7, "story": sentences}]))
    assert (same["id"], same["story"]) == ("7", one["story"])
    assert [step["position"] for step in long["steps"]] == [2, 5, 6]
    assert len(long["story"]) == 7 and long["story"][3] == "Mr. Smith paid 3.50 for it."
    assert model.complete([]) == []


def test_as_published_a_given_rule_reaches_the_sentence_model_verbatim(published):
    model = published
    plain, steered, other = model.complete(
        [
            STORY,
            {"story": STORY, "rules": [{"position": 3, "effect": [RULE, "x"]}]},
            {"story": STORY, "rules": [{"position": 4, "cause": RULE}]},
        ]
    )
    first = steered["steps"][0]
    assert first["effect"] == [RULE, "x"] and first["cause"] == plain["steps"][0]["cause"]
    assert other["steps"][0] == plain["steps"][0] and other["steps"][1]["cause"] == [RULE]

    # With both sets given, the sentence is the model's continuation of exactly that text.
    steered, *_ = model.complete([STORY] * 2, effect={3: [RULE, "x"]}, cause={3: "y"})
    vocabulary, limits = model.method.vocabulary, model.method.settings.limits
    marks, encode = vocabulary.marks, vocabulary.encode
    prompt = np.hstack(
        [
            *(marks.effect, encode(RULE), marks.rule, encode("x"), marks.cause, encode("y")),
            *(marks.eok, marks.sos, encode("Ann baked a cake. It smelled good."), marks.sep),
            *(encode("Everyone asked for more."), marks.eos),
        ]
    )
    options = {"limit": limits.sentence, "beam": limits.beam, "rules": False}
    options["penalty"] = limits.repeat_penalty
    tokens = write(model.method.models[1], layouts.stack([prompt]), marks, **options)
    assert steered["generated"][0] == vocabulary.decode(np.asarray(tokens[0]))
    assert steered["generated"][0] != plain["generated"][0]


@pytest.mark.parametrize(
    ("story", "options", "message"),
    [
        (STORY, {"effect": {2: RULE}}, "give one of 3, 4"),
        (STORY, {"effect": {3: "a cake " * 40}}, "tokens of at most 32"),
        (STORY, {"effect": [RULE]}, "by position"),
        (STORY, {"cause": {3: [5]}}, "is no rule"),
        ("It rained. [MASK:1]", {"cause": {2: RULE}}, "a sentence after the gap"),
        ("[MASK:1] It rained.", {"effect": {1: RULE}}, "a sentence before the gap"),
        ({"story": STORY, "rules": [RULE]}, {}, 'cannot read "rules"'),
        ("It rained. We hid.", {}, "item:1: nothing to write"),
        ([STORY, 5], {}, "item:2: 5 is no story"),
        (STORY, {"start": {2: "Then"}}, "give one of 3, 4"),
        (STORY, {"start": {3: "Ann left."}}, "no start of a sentence"),
        (STORY, {"start": {3: "a cake " * 9}}, "tokens of at most 8"),
        (STORY, {"n_best": 0}, "n_best=0"),
        (STORY, {"top_p": 0.5}, "give a temperature"),
        (STORY, {"top_p": 2, "temperature": 1}, "top_p=2"),
        (STORY, {"n_best": 2, "memory": True}, "plain search"),
    ],
)
def test_what_cannot_be_done_as_asked_is_refused(model, story, options, message):
    with pytest.raises(UserError, match=message):
        model.complete(story, **options)


@pytest.mark.parametrize("recipe", ["model", "published"])
def test_plain_rules_and_first_words_are_kept_in_every_search(request, recipe):
    story = {"story": STORY, "rules": [{"position": 4, "start": "Then Zo", "effect": "Bo comes"}]}
    for options in ({}, {"n_best": 2}):
        found, _ = request.getfixturevalue(recipe).complete(
            [story] * 2, start={3: "She"}, **options
        )
        for each in (found, *found.get("alternatives", ())):
            assert each["story"][2].startswith("She") and each["story"][3].startswith("Then Zo")
            assert each["steps"][1]["effect"] == ["Bo comes"]


def test_the_n_best_are_distinct_ordered_and_keep_given_rules(model):
    one_gap = "Ann baked a cake. [MASK:1] Everyone asked for more."
    plain = model.complete([one_gap, LONG])[0]
    found = model.complete(
        [one_gap, {"story": LONG, "rules": {"position": 5, "effect": RULE}}], n_best=2
    )
    assert found[0]["story"] == plain["story"]
    for best in found:
        (second,) = best["alternatives"]
        assert best["score"] >= second["score"] and best["story"] != second["story"]
    assert all(each["steps"][1]["effect"] == [RULE] for each in (best, second))


def test_as_published_a_score_is_the_sentences_mean_log_probability(workdir):
    params = jax.tree.map(np.array, (model := loaded(workdir, "paper")).params)
    # It writes whole words only, so that its text is encoded again as it was written.
    vocabulary = model.method.vocabulary
    is_word = [
        token == vocabulary.marks.end
        or [*vocabulary.encode(vocabulary.decode(np.array([token])))] == [token]
        for token in range(vocabulary.size)
    ]
    params["final_norm"]["scale"][0], params["final_norm"]["bias"][0] = 0, 50
    params["token_table"][: vocabulary.size, 0] = is_word
    model.method.models = (model.method.backbones.config.for_decoding(params),) * 2
    given = {3: RULE, 4: RULE}
    best, _ = model.complete([STORY] * 2, effect=given, cause=given, n_best=2)
    story, sequencer = Story("", tuple(best["story"]), (2, 3)), model.method.sequencer
    examples = sequencer.joint_examples(story, [[[RULE]] * 2] * 2)["sentence"]
    ((nll, tokens),) = likelihoods(
        model.method.backbones.config, model.method.store.hardware, params, [examples]
    )
    # Perplexity counts one [END] a story, and the score that of each sentence.
    assert best["score"] == pytest.approx(-nll / (tokens + 1), abs=2e-3)


def test_samples_depend_on_the_seed_and_not_on_the_neighbours(model):
    def sample(stories, seed):
        found = model.complete(stories, temperature=2, top_p=0.95, seed=seed, n_best=2)
        return [[each["story"] for each in (best, *best["alternatives"])] for best in found]

    first = sample([STORY, LONG], 1)
    assert first == sample([LONG, STORY], 1)[::-1]
    assert first[0][0] != first[0][1] and first[0] != sample([STORY, LONG], 2)[0]


def test_complete_takes_rules_from_flags_and_saves_the_memory(workdir, tmp_path, capsys):
    (source := tmp_path / "in.txt").write_text(f"{STORY}\n{STORY.replace('Ann', 'Bo')}\n")
    flags = ["--effect", 4, RULE, "--effect", 4, "x", f"--memory={tmp_path / 'm.npz'}"]
    found = command(capsys, "complete", f"--model={workdir}", f"--input={source}", *flags)
    assert found[1]["steps"][1]["effect"] == [RULE, "x"] and "memory" not in found[1]
    arrays, vocabulary = np.load(tmp_path / "m.npz"), coins_jax.load(workdir).method.vocabulary
    assert sorted(arrays) == ["mask_1", "mask_2", "states_1", "states_2"]
    assert arrays["states_2"].shape == (2, 64, 64)
    assert arrays["mask_2"][1, :32].sum() == len(vocabulary.encode("Someone_A is proud and x"))
    np.testing.assert_array_equal(arrays["states_2"].any(2), arrays["mask_2"])


def test_rules_for_training_are_the_runs_own_silver_rules(workdir, tmp_path, capsys):
    flags = [f"--input={SAMPLE / 'train.csv'}", f"--output={tmp_path / 'silver.jsonl'}"]
    command(capsys, "rules", f"--model={workdir}", *flags, "--for_training")
    found = read_silver(str(tmp_path / "silver.jsonl"), "specific")
    stored = read_silver(str(workdir / "silver/rules.jsonl"), "specific")
    shared = found.keys() & stored.keys()
    assert len(shared) > 10 and all(found[key] == stored[key] for key in shared)


def test_rules_of_a_story_with_a_gap_are_those_of_its_first_step(published):
    model = published
    sets = {(s["sentence"], s["relation"]): s["rules"] for s in model.rules(STORY)["rule_sets"]}
    step = model.complete([STORY] * 2)[0]["steps"][0]
    assert len(sets) == 6 and (sets[2, "effect"], sets[5, "cause"]) == (
        step["effect"],
        step["cause"],
    )
    with pytest.raises(UserError, match=r"no sentence 3; give some of \[1, 2, 5\]"):
        model.rules(STORY, [3])


def test_gaps_anywhere_cover_all_shapes_and_leave_the_test_set_alone():
    def corpus(gaps):
        values = read_config("coins:tiny", {"data.train": SAMPLE / "train.csv", "data.gaps": gaps})
        return build_corpus(configs.build(Settings, values), History())

    varied, usual = corpus("anywhere"), corpus("task")
    assert varied.test == usual.test and varied.train == corpus("anywhere").train
    assert [dataclasses.replace(story, missing=(2, 3)) for story in varied.train] == usual.train
    shapes = {story.missing for story in varied.train}
    assert {slot for shape in shapes for slot in shape} == set(range(5))
    assert any(max(np.diff(shape), default=0) > 1 for shape in shapes)


def test_a_config_object_is_the_run_that_the_flags_describe(workdir, tmp_path):
    config = coins_jax.get_config("tiny")
    config.dtype, config.seed = "float32", 1
    with pytest.raises(UserError, match="seed was 0, now 1"):
        coins_jax.train(config, workdir)
    config.seed = 0
    assert coins_jax.train(config, workdir) == read(workdir / "results.json")
    with pytest.raises(AttributeError):
        config.sead = 1

    config = coins_jax.get_config(method="seq2seq")
    config.training.epochs = 3
    values = config_files.resolve(config, {})
    assert values == read_config("coins", {"method": "seq2seq", "training.epochs": 3})
