"""Every row of the benchmark runs without real data, on shrunk models. Nothing is timed."""

import functools
import importlib
import json
import re

import pytest
from etils import epath
from run import ROWS
from runs import Process, read

from coins_jax.core import config_files
from coins_jax.models.llama import LlamaConfig
from coins_jax.settings import Settings

SMALL = {"layers": 2, "width": 32, "heads": 2, "inner_width": 64}


@pytest.mark.slow
@pytest.mark.parametrize("name", ROWS)
def test_a_row_runs_on_stand_ins(name, tmp_path, monkeypatch):
    for package in ("ctranslate2", "uv"):
        pytest.importorskip(package, reason="needs the bench extra")
    contest, inputs, encoder, graphs, module = map(
        importlib.import_module, ("contest", "inputs", "encoder", "graphs", ROWS[name])
    )
    monkeypatch.delenv("COINS_JAX_DATA", raising=False)
    monkeypatch.setattr(encoder, "BertConfig", functools.partial(encoder.BertConfig, **SMALL))
    monkeypatch.setattr("decoding.STORIES", 2)
    llama = LlamaConfig(4096, **SMALL, kv_heads=1, head_size=16)
    for user in ("train_coins", "decoding"):
        monkeypatch.setattr(f"{user}.SMOLLM2", llama)
    monkeypatch.setattr(graphs, "EDGES", 1000)
    for side in ("OURS", "GENSIM"):
        monkeypatch.setattr(
            graphs, side, graphs.Embedding(width=4, walks=1, walk_length=4, epochs=1)
        )
    found = getattr(module, name)(
        inputs.Inputs(tmp_path, epath.Path("unused"), shape=inputs.GPT2Config(4096, **SMALL))
    )
    row = contest.measure(found, 1, lambda: 1e11)
    assert row["ratio"] == pytest.approx(row["ours"] / row["peer"])
    assert row["agreement"]


def test_the_benchmarks_settings_are_the_shipped_ones():
    from inputs import SETTINGS

    shipped = config_files.to_settings(Settings, "coins", {"recipe": "paper", "limits.rules": 48})
    assert {name: getattr(shipped, name) for name in SETTINGS} == SETTINGS


@pytest.mark.slow
def test_the_gpu_command_needs_no_network_and_no_config_library(tmp_path):
    for name in ("ml_collections", "tensorflow_datasets", "tensorboardX", "textblob"):
        (tmp_path / f"{name}.py").write_text("raise ImportError")
    output, env = tmp_path / "results.json", {"PYTHONPATH": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    env["JAX_NUM_CPU_DEVICES"] = "1"
    flags = "--toy", f"--output={output}", "--parts", "values", "training_4", "recursion_1"
    with Process("benchmarks/accelerator.py", *flags, env=env) as process:
        process.until(output.exists)
        assert list(json.loads(output.read_text())["parts"]) == ["values"]
        process.ends_with(0)
    values, training, recursion = json.loads(output.read_text())["parts"].values()
    assert sum(line.startswith("passed") for line in values["checks"]) == 4
    ours, theirs = map(float, re.findall(r"\d+\.\d+", training["agreement"]))
    assert ours == pytest.approx(theirs, rel=0.02)
    assert recursion["agreement"].startswith("2 of 2 ")


def test_the_gpu_command_stops_in_time(tmp_path):
    flags = "--minutes=0", f"--output={tmp_path}/results.json"
    with Process("benchmarks/accelerator.py", *flags) as process:
        assert process.ends_with(0).count("out of time") == 5


def test_a_run_replaces_its_like_in_the_table_and_is_drawn_beside_the_paper(copy_of):
    import sizes

    results = read((workdir := copy_of("coins")) / "results.json")
    verdict = {"coherent": 50, "intervals": {"coherent": [25, 75]}, "stories": 1200}
    (workdir / "judge.json").write_text(json.dumps(verdict))
    train, test = (results["data"]["splits"][name]["size"] for name in ("train", "test"))
    other = "| NSC | Default recipe | 3,000 | 1,000 |  | 20.0 (19.0\u201322.0) |  |  |  |  |  |\n"
    stale = f"| NSC | Default recipe | {train} | {test} | 1.0 |  |  |  |  |  |  |\n"
    head = f"| {' | '.join(sizes.COLUMNS)} |\n|---|\n"

    with pytest.raises(SystemExit, match="settings of no row"):
        sizes.entered(head, [workdir])
    config = read(workdir / "config.json")
    config["settings"]["annotator"].update(
        batch_size=4, learning_rate=2e-4, warmup=0.05, dev_every=100
    )
    (workdir / "config.json").write_text(json.dumps(config))

    page, lines = sizes.entered(f"Before\n{head}{other}{stale}\nAfter", [workdir])
    assert stale not in page and other in page and page.endswith("|\n\nAfter")
    assert sizes.entered(page, [workdir])[0] == page
    assert [line["Model"] for line in lines] == ["Default recipe"] * 2 + [sizes.COPY]
    assert (lines[0]["Coherent"], lines[0]["Judged"]) == ("50.0 (25.0\u201375.0)", "1,200")
    handles, labels = sizes.figure(lines).axes[0].get_legend_handles_labels()
    drawn = dict(zip(labels, handles, strict=True))
    assert drawn["GPT-2, published"].get_xydata().tolist() == [[88_344, 16.66]]
    points = [[train, round(results["test"]["bleu1"], 1)], [3000, 20]]
    assert drawn["Default recipe"].lines[0].get_xydata().tolist() == points
