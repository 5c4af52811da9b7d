"""An export goes up with the hub's own tool, and comes down by its name."""

import json

import hub_server
import huggingface_hub.constants
import pytest
from runs import Process, read

import coins_jax
import erec_jax


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with hub_server.serving() as server:
        constants = huggingface_hub.constants
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.chdir(tmp_path)
        yield server


@pytest.mark.parametrize(("package", "verb"), [(coins_jax, "complete"), (erec_jax, "predict")])
def test_an_uploaded_export_gives_its_runs_outputs(
    hub, tiny_run, command, tmp_path, monkeypatch, package, verb
):
    workdir = tiny_run(system := package.__name__.removesuffix("_jax")).workdir
    command(system, "export", f"--model={workdir}", "--format=orbax", "--output=export")
    assert huggingface_hub.ModelCard.load("export/README.md").data.tags == ["coins-jax", system]
    env = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "home"), "HF_TOKEN": "none"}
    env |= {
        "HF_HUB_DISABLE_XET": "1",
        "HF_HUB_DISABLE_UPDATE_CHECK": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    with Process(
        "-m", "huggingface_hub.cli.hf", "upload", "someone/model", tmp_path / "export", env=env
    ) as upload:
        upload.ends_with(0)

    printed = command(system, verb, "--model=someone/model@main", f"--input={workdir}/test.jsonl")
    key = {"coins": "story", "erec": "choice"}[system]
    assert [json.loads(line)[key] for line in printed.splitlines()] == [
        each[key] for each in read(workdir / "predictions.jsonl")
    ]
    asked = len(hub.asked)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert hasattr(package.load("someone/model"), verb) and len(hub.asked) == asked


def test_another_kind_of_model_is_refused_before_its_weights_are_fetched(hub, command):
    hub.repositories["someone/gpt"] = {"config.json": b"{}", "model.safetensors": b"large"}
    assert "holds no run" in command("coins", "evaluate", "--model=someone/gpt", status=1)
    assert set(hub.asked) == {"config.json"}
    assert "did not serve it" in command("erec", "evaluate", "--model=someone/gpt@v2", status=1)


def test_a_mistyped_folder_is_not_sent_to_the_hub(hub, command, tmp_path):
    (tmp_path / "runs").mkdir()
    assert "holds no run; name" in command("coins", "evaluate", "--model=runs/secret", status=1)
    assert not hub.asked
