"""What each release stored opens, and gives the outputs that it gave."""

import json
import tarfile

import pytest
from runs import read

RELEASES = ["e685132"]


@pytest.fixture(params=RELEASES)
def stored(request, real_data, tmp_path):
    if not (archive := real_data.parent / "released" / f"{request.param}.tar.gz").exists():
        pytest.skip("no released samples lie beside COINS_JAX_DATA")
    with tarfile.open(archive) as members:
        members.extractall(tmp_path, filter="data")
    return tmp_path


@pytest.mark.parametrize("kind", ["workdir", "export"])
@pytest.mark.parametrize(("system", "verb"), [("coins", "complete"), ("erec", "predict")])
def test_a_stored_model_gives_its_outputs(command, stored, system, verb, kind):
    model, source = f"--model={stored}/{system}-{kind}", f"--input={stored}/{system}-input.jsonl"
    found = [*map(json.loads, command(system, verb, model, source, "--dtype=float32").splitlines())]
    wanted = read(stored / f"{system}-expected.jsonl")
    for got, want in zip(found, wanted, strict=True):
        assert got.pop("scores", []) == pytest.approx(want.pop("scores", []), abs=1e-6)
        assert got == want


@pytest.mark.parametrize(
    ("system", "flags"),
    [
        ("coins", ["--config.annotator.epochs=12", "--config.training.epochs=25"]),
        ("erec", ["--config.copa.epochs=20"]),
    ],
)
def test_a_stored_workdir_is_continued_reported_and_exported(command, stored, system, flags):
    workdir, before = stored / f"{system}-workdir", read(stored / f"{system}-workdir/results.json")
    command(system, "train", f"--config={system}:tiny", f"--workdir={workdir}", "--reuse", *flags)
    assert read(workdir / "results.json") == before
    assert "<html" in command(system, "report", f"--model={workdir}")
    command(system, "export", f"--model={workdir}", "--format=orbax", f"--output={stored}/new")
    assert read(stored / "new/results.json") == before


def test_a_run_from_a_stored_model_keeps_its_recipe(command, stored):
    flags = (
        f"--config.init_from={stored}/coins-export",
        f"--workdir={stored}/new",
        "--config.data.max_test=1",
    )
    command("coins", "train", "--config=coins:tiny", *flags)
    settings = read(stored / "new/config.json")["settings"]
    assert (settings["recipe"], settings["rules"]) == ("paper", "general")
