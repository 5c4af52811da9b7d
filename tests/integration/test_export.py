"""Each export against its workdir, and the manual's examples in a process without this project."""

import json
import os
import re
import shutil
import subprocess
import sys

import bucket
import jax
import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers
from runs import ROOT, Process, listing, read

import coins_jax.cli
import erec_jax.cli
from coins_jax import methods
from coins_jax.core.training.checkpoints import Checkpoint, trained
from coins_jax.core.workflow.selfcheck import large_random_params
from coins_jax.data.records import Story
from erec_jax.data.questions import read_questions
from erec_jax.data.splits import SAMPLE
from erec_jax.objectives.training import MODEL
from erec_jax.pipeline.prediction import Predictor

EXAMPLES = re.findall(r"```python\n(.*?)```", (ROOT / "docs/export.md").read_text(), re.S)
MAIN = {"coins": coins_jax.cli.main, "erec": erec_jax.cli.main}
STORY = "Ann baked a cake. It smelled good. [MASK] Everyone asked for more."
QUESTION = "premise,choice1,choice2,asks_for\nAnn dropped the cup.,It broke.,It sang.,effect"


def example(folder):
    """What the manual's example for this export prints."""
    (code,) = (code for code in EXAMPLES if f'"{folder.name}' in code)
    code = "import sys; sys.modules['coins_jax'] = sys.modules['erec_jax'] = None\n" + code
    return subprocess.check_output([sys.executable, "-c", code], cwd=folder.parent, text=True)


@pytest.fixture
def run(capsys):
    def run(system, *flags, status=0):
        found, (out, err) = MAIN[system](list(map(str, flags))), capsys.readouterr()
        assert found == status, err
        return err if status else out

    return run


@pytest.fixture
def export(run, tmp_path):
    def export(system, workdir, kind, *flags):
        folder = tmp_path / f"{system}-{kind}"
        run(
            system, "export", f"--model={workdir}", f"--format={kind}", f"--output={folder}", *flags
        )
        assert read(folder / "export.json")["format_version"] == 4
        private = re.compile(
            f"{re.escape(str(ROOT))}|{tmp_path.name}|grandmother used|spicy curry".encode()
        )
        assert not [path for path in listing(folder) if private.search(path.read_bytes())]
        return folder

    return export


def replace_params(workdir, stage, shapes):
    Checkpoint(trained(workdir, stage).folder).save(large_random_params(shapes))


@pytest.fixture
def coins(tiny_run, tmp_path):
    """With large random weights: the tiny model writes much the same whatever it reads."""
    workdir = shutil.copytree(tiny_run("coins").workdir, tmp_path / "coins")
    shapes = methods.load(workdir).shapes()
    replace_params(workdir, "joint", {"rule": shapes, "sentence": shapes})
    (tmp_path / "story.txt").write_text(STORY)
    return workdir


@pytest.fixture
def erec(tiny_run, tmp_path):
    workdir = shutil.copytree(tiny_run("erec").workdir, tmp_path / "erec")
    replace_params(workdir, "fine_tuning", {MODEL: Predictor.load(workdir).params})
    (tmp_path / "question.csv").write_text(QUESTION)
    return workdir


def test_coins_from_orbax_with_the_workdir_gone(coins, export, run, tmp_path):
    source = f"--input={tmp_path}/story.txt"
    want, scores = (
        run("coins", "complete", f"--model={coins}", source),
        read(coins / "results.json"),
    )
    folder = export("coins", coins, "orbax")
    assert "is not empty" in run(
        "coins", "export", f"--model={coins}", "--format=orbax", f"--output={folder}", status=1
    )
    shutil.rmtree(coins)
    program = "import sys, coins_jax.cli; sys.exit(coins_jax.cli.main())"
    offline = {"HF_HUB_OFFLINE": "1", "JAX_NUM_CPU_DEVICES": "1"}
    with Process("-c", program, "complete", f"--model={folder}", source, env=offline) as process:
        assert want in process.ends_with(0)
    assert example(folder) == "(64, 256)\n"
    assert f"| `ppl` | `{scores['test']['ppl']:.2f}` |" in (folder / "README.md").read_text()
    assert "name one with --input" in run("coins", "evaluate", f"--model={folder}", status=1)
    train = "train", "--config=coins:tiny", f"--workdir={folder}"
    assert "is an export" in run("coins", *train, status=1)


def test_coins_in_pytorch(coins, export):
    folder, ours = export("coins", coins, "huggingface"), methods.load(coins)
    story = Story("", tuple(STORY.replace("[MASK]", ". .").replace(". ", ".|").split("|")), (2, 3))
    tokens = ours.sequencer.rule_prompt(ours.sequencer.view(story, story.missing), 1, 0)
    text = "<|endoftext|>Ending: Everyone asked for more.\n"
    text += "Story: Ann baked a cake. It smelled good. ... ...\nNext:"
    for stage, name in [("joint", "rule"), ("joint", "sentence"), ("annotator", "annotator")]:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder / name)
        assert tokenizer(text).input_ids == tokens.tolist()
        theirs = transformers.AutoModelForCausalLM.from_pretrained(folder / name)
        want = theirs(torch.tensor(tokens[None])).logits.detach()
        model, length = (
            ours.backbones.config.bind(jax.device_get(ours.backbones.trained(stage, name))),
            len(tokens),
        )
        inputs = tokens[None], np.arange(length)[None], np.tri(length, dtype=bool)[None]
        got = jax.jit(lambda model, *inputs: model.logits(model(*inputs)))(model, *inputs)
        np.testing.assert_allclose(got[..., : ours.backbones.config.vocab_size], want, atol=1e-3)
    assert example(folder).startswith(text)


@pytest.mark.parametrize("major", [4, 5])
def test_the_tokenizers_output_is_the_models_input(coins, export, major):
    if major == 4 and "TRANSFORMERS_4" not in os.environ:
        pytest.skip("TRANSFORMERS_4 does not name a folder with that version, as .ci/run does")
    program = """
import sys, transformers as t
inputs = t.AutoTokenizer.from_pretrained(sys.argv[1])("[SOS] Ann ran.", return_tensors="pt")
model = t.GPT2LMHeadModel.from_pretrained(sys.argv[1])
print(t.__version__[0], bool((model(**inputs).logits == model(inputs.input_ids).logits).all()))
"""
    env = os.environ | ({"PYTHONPATH": os.environ["TRANSFORMERS_4"]} if major == 4 else {})
    folder = export("coins", coins, "huggingface") / "sentence"
    printed = subprocess.check_output([sys.executable, "-c", program, folder], env=env, text=True)
    assert printed.split() == [str(major), "True"]


@pytest.fixture(params=["cpu", "accelerator"])
def branch(request, monkeypatch):
    """Each of an export's two branches is run here."""
    if request.param == "accelerator":
        monkeypatch.setattr(jax.lax, "platform_dependent", lambda cpu, default: default())


def test_coins_as_stablehlo(coins, export, run, tmp_path, branch):
    want = json.loads(run("coins", "complete", f"--model={coins}", f"--input={tmp_path}/story.txt"))
    folder = export("coins", coins, "stablehlo", "--batch_size=2")
    assert json.loads(example(folder)) == want["generated"]
    program = jax.export.deserialize(bytearray((folder / "recursion.stablehlo").read_bytes()))
    assert program.platforms == ("cpu", "cuda", "tpu")


def test_erec_from_orbax_by_the_launcher(erec, export, run, tmp_path):
    source, folder = f"--input={SAMPLE}/copa_test.csv", tmp_path / "launched"
    want = run("erec", "predict", f"--model={erec}", source)
    with Process(
        "launch/export.py", f"--model={erec}", "--format=orbax", f"--output={folder}"
    ) as process:
        process.ends_with(0)
    shutil.rmtree(erec)
    assert run("erec", "predict", f"--model={export('erec', folder, 'orbax')}", source) == want

    cause, effect = (SAMPLE / "pairs.csv").read_text().splitlines()[1].split(",")
    (tmp_path / "seen.csv").write_text(f"{QUESTION}\n{effect},{cause},No.,cause")
    flags = [
        f"--config.data.train={SAMPLE}/copa_train.csv",
        f"--config.data.test={tmp_path}/seen.csv",
    ]
    flags += ["--config=erec:tiny", f"--config.init_from={folder}", f"--workdir={tmp_path}/next"]
    assert "seen.csv:3: init_from trained on a pair" in run("erec", "train", *flags, status=1)


def test_erec_as_stablehlo(erec, export, run, tmp_path, branch):
    want = json.loads(run("erec", "predict", f"--model={erec}", f"--input={tmp_path}/question.csv"))
    folder = export("erec", erec, "stablehlo")
    assert float(example(folder)) == pytest.approx(want["scores"][0], abs=1e-4)

    ours, questions = (
        Predictor.load(erec),
        list(read_questions(f"{SAMPLE}/copa_test.csv", "copa")),
    )
    pairs = [
        pair for each in ours.encoding.sequencer.questions(questions).alternatives for pair in each
    ]
    inputs = np.full((3, len(pairs), 70), -1, np.int32)
    for row, pair in enumerate(pairs):
        inputs[:, row, : len(pair.tokens)] = pair[:3]
    program = jax.export.deserialize(bytearray((folder / "scorer.stablehlo").read_bytes()))
    got = program.call(safetensors.numpy.load_file(folder / "weights.safetensors"), *inputs)
    want = [score for each in ours.predict(questions) for score in each["scores"]]
    np.testing.assert_allclose(got, want, atol=1e-4)


def test_only_plain_bert_goes_to_pytorch(erec, export, run, tmp_path):
    flags = f"--model={erec}", "--format=huggingface", f"--output={tmp_path}/out"
    assert "no class for EREC's K-Encoder" in run("erec", "export", *flags, status=1)
    assert not list(tmp_path.glob("*out*"))

    config = erec / "config.json"
    config.write_text(config.read_text().replace('"method": "erec"', '"method": "bert"'))
    replace_params(erec, "fine_tuning", {MODEL: Predictor.load(erec).params})
    want = json.loads(run("erec", "predict", f"--model={erec}", f"--input={tmp_path}/question.csv"))
    folder = export("erec", erec, "huggingface")
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(
        ["Ann dropped the cup."] * 2, ["It broke.", "It sang."], padding=True, return_tensors="pt"
    )
    model = transformers.AutoModelForMultipleChoice.from_pretrained(folder)
    got = model(**{name: tensor[None] for name, tensor in inputs.items()}).logits[0].tolist()
    assert got == pytest.approx(want["scores"], abs=1e-3)


@pytest.mark.slow
def test_models_configs_inputs_and_outputs_may_be_in_a_bucket(coins, run, tmp_path):
    def in_bucket(*flags):
        (tmp_path / "main.py").write_text(
            "import sys, coins_jax.cli; sys.exit(coins_jax.cli.main())"
        )
        with Process("tests/bucket.py", tmp_path / "main.py", *flags) as process:
            return process.ends_with(0)

    want, at = (
        run("coins", "complete", f"--model={coins}", f"--input={tmp_path}/story.txt"),
        "gs://bucket",
    )
    with bucket.serve() as server:
        server.objects["story.txt"] = STORY.encode(), 1
        server.objects["config.py"] = (ROOT / "configs/coins.py").read_bytes(), 1
        for kind in ("orbax", "huggingface"):
            in_bucket("export", f"--model={coins}", f"--format={kind}", f"--output={at}/{kind}")
        in_bucket(
            "complete", f"--model={at}/orbax", f"--input={at}/story.txt", f"--output={at}/out"
        )
        assert server.objects["out"][0].decode() == want
        for name, start in (("model", "huggingface/rule"), ("init_from", "orbax")):
            flags = f"--config.{name}={at}/{start}", f"--workdir={tmp_path / name}"
            assert "bleu1" in in_bucket("train", f"--config={at}/config.py:tiny", *flags)
