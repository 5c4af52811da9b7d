"""Every row of the benchmark runs without real data, on shrunk models. Nothing is timed."""

import functools
import importlib

import pytest
from etils import epath
from run import ROWS

pytestmark = pytest.mark.slow
SMALL = {"layers": 2, "width": 32, "heads": 2, "inner_width": 64}


@pytest.mark.parametrize("name", ROWS)
def test_a_row_runs_on_stand_ins(name, tmp_path, monkeypatch):
    for package in ("ctranslate2", "uv"):
        pytest.importorskip(package, reason="needs the bench extra")
    contest, inputs, encoder, graphs, module = map(
        importlib.import_module, ("contest", "inputs", "encoder", "graphs", ROWS[name])
    )
    monkeypatch.delenv("COINS_JAX_DATA", raising=False)
    monkeypatch.setattr(inputs, "GPT2Config", lambda _, kind=inputs.GPT2Config: kind(4096, **SMALL))
    monkeypatch.setattr(encoder, "BertConfig", functools.partial(encoder.BertConfig, **SMALL))
    monkeypatch.setattr("decoding.STORIES", 2)
    monkeypatch.setattr(graphs, "EDGES", 1000)
    for side in ("OURS", "GENSIM"):
        monkeypatch.setattr(
            graphs, side, graphs.Embedding(width=4, walks=1, walk_length=4, epochs=1)
        )
    found = getattr(module, name)(inputs.Inputs(tmp_path, epath.Path("unused")))
    row = contest.measure(found, 1, lambda: 1e11)
    assert row["ratio"] == pytest.approx(row["ours"] / row["peer"])
    assert row["agreement"]
