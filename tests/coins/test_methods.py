"""Every story method from files to completions, the analyses, and a method from outside."""

import json
import shutil
import tomllib

import jax
import numpy as np
import optax
import pytest
import sacrebleu
from etils.epath import Path
from references import saved_backbone, vocabulary
from runs import ROOT, read

from coins_jax import gpt2, layouts, packing
from coins_jax.cli import main
from coins_jax.core.config_files import read_config
from coins_jax.core.workflow.selfcheck import large_random_params
from coins_jax.core.workflow.sharing import Store
from coins_jax.data.records import Story
from coins_jax.data.splits import SAMPLE
from coins_jax.data.stories import read_stories
from coins_jax.evaluation import metrics
from coins_jax.inputs.sequences import Sequencer
from coins_jax.layouts import PAD, Limits, unpad
from coins_jax.methods import METHODS
from coins_jax.methods.coins import _from_other_stories
from coins_jax.pipeline import assembly
from coins_jax.recursion import Stepper

FEW = read_stories(str(SAMPLE / "train.csv"))[:3]
RECURRENT = "seq2seq", "ie_ga"
DATA = {"dev": "dev.csv", "test": "test.csv", "glucose": "rules.csv", "omcs": "omcs.txt"}
DATA |= {"conceptnet": "conceptnet.tsv", "atomic": "atomic.csv"}


def train(workdir, *flags, **settings):
    given = [f"--config.{key.replace('__', '.')}={value}" for key, value in settings.items()]
    return main(["train", "--config=coins:tiny", f"--workdir={workdir}", *given, *flags])


def complete(model, source, capsys):
    capsys.readouterr()
    assert main(["complete", f"--model={model}", f"--input={source}"]) == 0
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


@pytest.mark.parametrize(
    "method",
    [
        # The recurrent models take many steps, and the other GPT-2s differ little from `ke`.
        pytest.param(name, marks=[pytest.mark.slow] * (name not in ("ke", "grf")))
        for name in METHODS
    ],
)
def test_a_method_learns_three_stories_by_heart_and_exports(method, tmp_path, capsys):
    lines = "".join("\t".join(story.sentences) + "\n" for story in FEW)
    (tmp_path / "few.tsv").write_text(lines)
    # One long epoch, so that the dev loss cannot prefer an earlier checkpoint.
    (tmp_path / "train.tsv").write_text(lines * (800 if method in RECURRENT else 400))
    settings = {f"data__{key}": SAMPLE / name for key, name in DATA.items()}
    settings |= {"data__train": tmp_path / "train.tsv", "data__max_test": 3, "task": "seg"}
    settings |= {"training__epochs": 1, "training__batch_size": 3, "limits__sentence": 32}
    settings |= {"annotator__epochs": 1, "knowledge__epochs": 1, "knowledge__max_sentences": 32}
    rate = {"seq2seq": 0.01, "ie_ga": 0.02}.get(method, 0.005)
    settings |= {"training__learning_rate": rate, "dropout": 0, "dtype": "float32"}
    assert train(tmp_path / "run", method=method, **settings) == 0
    assert 1 < read(tmp_path / "run/results.json")["test"]["ppl"] < np.inf
    export = [f"--model={tmp_path / 'run'}", f"--output={tmp_path / 'export'}"]
    if method in ("grf", *RECURRENT):
        assert main(["export", *export, "--format=huggingface"]) == 1
    assert main(["export", *export, "--format=orbax"]) == 0
    shutil.rmtree(tmp_path / "run")
    written = complete(tmp_path / "export", tmp_path / "few.tsv", capsys)
    assert [each["story"] for each in written] == [list(story.sentences) for story in FEW]


def test_a_recurrent_method_trains_and_writes_endings(tmp_path):
    assert train(tmp_path, method="ie_ga", training__epochs=1) == 0
    assert all(each["generated"][0] for each in read(tmp_path / "predictions.jsonl"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "gpt3"}, "use one of coins, gpt2, gpt2_stepwise, ke"),
        ({"method": "seq2seq", "task": "nsc"}, "train it with --config.task=seg"),
        ({"method": "gpt2", "analyses__ablations": True}, "has no rules"),
        ({"method": "grf", "data__train": SAMPLE / "train.csv"}, "needs data.conceptnet"),
        ({"method": "gpt2_omcs", "data__train": SAMPLE / "train.csv"}, "needs data.omcs"),
        ({"method": "glucose_gpt2", "data__train": SAMPLE / "train.csv"}, "data.glucose is not"),
        ({"analyses__other_rules": True, "data__max_test": 1}, "two or more different"),
    ],
)
def test_what_a_method_lacks_is_refused_before_anything_is_written(
    settings, message, tmp_path, capsys
):
    assert train(tmp_path / "run", **settings) == 1
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("shown", "want"),
    [
        ("full", "[EFFECT] e [CAUSE] c [EOK] [SOS] a b [SEP] d [EOS]"),
        ("rules_only", "[EFFECT] e [CAUSE] c [EOK] [SOS] [EOS]"),
        ("no_rules", "[EOK] [SOS] a b [SEP] d [EOS]"),
        ("no_rules_no_ending", "[EOK] [SOS] a b [EOS]"),
        ("no_ending", "[EFFECT] e [CAUSE] c [EOK] [SOS] a b [EOS]"),
    ],
)
def test_the_ablations_layouts(shown, want):
    sequencer = Sequencer(vocabulary(), Limits(8, 8, 1, 0, 0))
    view = sequencer.view(Story("", ("a", "b", "x", "y", "d")), (2, 3))
    rules = [sequencer.rule_set([text], 0) for text in "ec"]
    prompt = unpad(sequencer.layout.sentence_prompt(*view, rules, shown))
    text = vocabulary().tokenizer.decode(prompt.tolist(), skip_special_tokens=False)
    assert text.replace("[", " [").split() == want.split()


def test_one_annotator_serves_all_runs_that_would_train_it_alike(tmp_path):
    gpt2 = saved_backbone("gpt2", tmp_path / "model")

    def key(model=gpt2, **settings):
        given = {f"data.{name}": SAMPLE / DATA[name] for name in ("dev", "test", "glucose")}
        given |= {"data.train": SAMPLE / "train.csv", "model": model}
        given |= {name.replace("__", "."): value for name, value in settings.items()}
        values = read_config("coins:tiny", {name: str(value) for name, value in given.items()})
        pipeline = assembly.build(values, Path(tmp_path, "run"))
        return Store(tmp_path, tmp_path, pipeline.identity(), "")._key(pipeline.stages[0], [])

    usual = key()
    assert key(task="seg", data__max_train=5, data__max_test=2) == usual
    assert usual not in (key(data__max_glucose=5), key(data__split_seed=1), key(dropout=0))
    assert key("random", data__max_train=5) != key("random")


def test_no_story_of_the_control_keeps_its_own_rules():
    stories = [Story("", (text, "", "end"), (1,)) for text in "abcda"]
    given = [[story.sentences[0]] for story in stories]
    found = _from_other_stories(stories, given)
    assert all(theirs != own for theirs, own in zip(found, given, strict=True))
    assert _from_other_stories(stories[::-1], given[::-1]) == found[::-1]


def test_the_bleu_of_rules_matches_sacrebleu():
    written = ["a b b c d e f", "x y z z"]
    gold = [["a b q r s", "b b c u v w x"], ["x y k", "z l m n o p"]]
    counts = [metrics.rule_overlap(*pair) for pair in zip(written, gold, strict=True)]
    library = sacrebleu.BLEU(max_ngram_order=1).corpus_score(written, [*zip(*gold, strict=True)])
    assert metrics.scorer("rules")(metrics.summed(counts))["rules"] == pytest.approx(library.score)
    # The brevity penalty goes by the shortest reference.
    short = metrics.rule_overlap("A", ["a b c", "a b"])
    assert metrics.overlap_scores(short)["bleu1"] == pytest.approx(100 / np.e)


@pytest.fixture
def example(tmp_path, monkeypatch):
    """The example package, as pip would have registered it."""
    source = ROOT / "examples/no_repeats"
    points = tomllib.loads((source / "pyproject.toml").read_text())["project"]["entry-points"]
    (info := tmp_path / "site/no_repeats-0.1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: no-repeats\nVersion: 0.1\n")
    lines = [f"[{g}]\n{name} = {at}" for g, names in points.items() for name, at in names.items()]
    (info / "entry_points.txt").write_text("\n".join(lines))
    monkeypatch.syspath_prepend(info.parent)
    monkeypatch.syspath_prepend(source)
    return __import__("no_repeats")


def test_the_examples_loss_and_step_do_what_they_say(example):
    config, marks = gpt2.GPT2Config(48, 1, 16, 2, 32), layouts.Markers(*range(40, 48))
    params, rng = large_random_params(config.shapes), np.random.default_rng(0)
    rows = packing.pack([[packing.Pair(*rng.integers(40, size=(2, 4)))]], packing.Shape(8, 4), 48)
    model = config.for_decoding(params)
    logits = model.logits(packing.target_states(model, rows))[..., :48]
    plain = optax.softmax_cross_entropy_with_integer_labels(logits, rows.labels).mean()
    want = float(0.9 * plain - 0.1 * jax.nn.log_softmax(logits).mean())
    assert jax.jit(example.SmoothedLoss(config))(params, rows, None).sum() == pytest.approx(
        want, 1e-5
    )

    prompts, limits = rng.integers(40, size=(2, 5)), Limits(6, 6, 4, 0, 0)
    usual = np.asarray(Stepper(marks, limits).sentence(model, prompts, None))
    slots = np.full((2, 1, 8), PAD)
    slots[0, 0, :6] = usual[0]
    fresh = jax.jit(example.FreshSentences(marks, limits).sentence)(model, prompts, slots)
    assert (fresh == usual).all(1).tolist() == [False, True]


def test_a_registered_method_trains_with_all_analyses_and_completes(
    example, tiny_run, tmp_path, capsys, monkeypatch
):
    used, step = set(), example.FreshSentences.sentence
    monkeypatch.setattr(
        example.FreshSentences, "sentence", lambda self, *a: used.add(self.shown) or step(self, *a)
    )
    analyses = {f"analyses__{name}": True for name in ("ablations", "other_rules", "rule_quality")}
    assert train(tmp_path / "run", method="no_repeats", dtype="float32", **analyses) == 0
    assert len(used) == 4
    ours, theirs = (
        read(at / "results.json") for at in (tmp_path / "run", tiny_run("coins").workdir)
    )
    losses = [[r["stages"][s]["dev_loss"] for r in (ours, theirs)] for s in ("annotator", "joint")]
    assert [np.isclose(*pair) for pair in losses] == [True, False]
    variants = ["test", "rules_only", "no_ending", "no_rules_no_ending", "other_rules"]
    # Perplexity is taken without rules.
    assert len({ours[name]["ppl"] for name in variants}) == 4
    assert ours["intervals"].keys() == {
        *variants,
        "oracle",
        "gold",
        "copy",
        "annotator",
        "rule_model",
    }
    assert len(ours["rule_model"]) == 6
    written = complete(tmp_path / "run", tmp_path / "run/test.jsonl", capsys)
    assert written == read(tmp_path / "run/predictions.jsonl")
