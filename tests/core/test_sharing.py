"""Runs that share stages, on a pipeline that only notes what it computes."""

import threading

import pytest
from etils.epath import Path

from coins_jax.core.workflow import sharing, stages
from coins_jax.core.workflow.pipeline import Pipeline
from coins_jax.core.workflow.stages import Stage


@pytest.fixture
def train(tmp_path):
    (source := tmp_path / "code").mkdir()

    def run(name, code="1", redo=None, reuse=False, during=lambda: None, dtype="float32", **given):
        computed, workdir = [], Path(tmp_path, name)
        (source / "module.py").write_text(code)

        def work(folder):
            during()
            computed.append(folder.name)
            (folder / "made_by").write_text(name)
            (workdir / f"{folder.name}.txt").write_text(name)
            return {}

        Pipeline(
            stages=[
                Stage(
                    "first",
                    work,
                    ignores=("seed", "training"),
                    outputs=("first.txt", "first/made_by"),
                ),
                Stage("second", work, outputs=("second.txt", "second/made_by")),
            ],
            config={"system": "coins"},
            require_origin=lambda: None,
            identity=lambda: {"seed": 0, "training.rate": 1, "content of data": "a"} | given,
            texts={},
            run={"dtype": dtype, "int8": False},
            data={"bundled_sample": False, "splits": {}, "removed": {}},
            packages=[source],
            weights=1,
            report=lambda _: "",
        ).execute(workdir, redo=redo, reuse=reuse, shared=Path(tmp_path, "shared"))
        return computed

    return run


def test_a_stage_is_shared_only_where_nothing_that_matters_differs(train, tmp_path):
    assert train("a") == ["first", "second"]
    assert train("same") == []
    assert train("seed", seed=1) == train("rate", **{"training.rate": 2}) == ["second"]
    assert train("data", **{"content of data": "b"}) == ["first", "second"]
    assert train("type", dtype="bfloat16") == train("unknown", new_key=1) == ["first", "second"]
    assert train("redone", redo="second") == ["second"]
    # Each workdir stands alone.
    Path(tmp_path, "shared").rmtree()
    Path(tmp_path, "a").rmtree()
    for name in ("first/made_by", "first.txt"):
        assert (tmp_path / "seed" / name).read_text() == "a"


def test_older_codes_output_never_passes_for_new(train, tmp_path):
    train("old")
    assert train("reused", code="2", reuse=True, seed=1) == ["second"]
    first, second = (stages.read_record(Path(tmp_path, "reused"), n) for n in ("first", "second"))
    assert first["code"] != second["code"]
    assert train("new", code="2", seed=1) == ["first", "second"]


def test_a_run_waits_for_the_stage_that_another_is_computing(train, monkeypatch):
    monkeypatch.setattr(sharing, "WAIT_SECONDS", 0.01)
    waiting, found = threading.Event(), []
    monkeypatch.setattr(sharing.logger, "info", lambda *_: waiting.set())
    other = threading.Thread(target=lambda: found.append(train("b", seed=1)))

    def start_the_other():
        if not other.ident:
            other.start()
            assert waiting.wait(60)

    assert train("a", during=start_the_other) == ["first", "second"]
    other.join()
    assert found == [["second"]]


def test_an_edit_in_one_workdir_reaches_no_other(train, tmp_path):
    train("a")
    with open(tmp_path / "a/first/made_by", "r+") as file:
        file.write("edited")
    # What is built on the edit is not offered to the others either.
    assert train("a", redo="second") == ["second"]
    assert len([*tmp_path.glob("shared/second-*")]) == 2
    assert train("b") == []
    assert (tmp_path / "b/first/made_by").read_text() == "a"
