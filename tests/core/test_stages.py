import json
import signal

import bucket
import pytest
from etils import epath
from hypothesis import given
from hypothesis import strategies as st
from runs import flip_a_byte
from tqdm import tqdm

from coins_jax.core.errors import Stopped, UserError
from coins_jax.core.parallel import hosts, shards
from coins_jax.core.training.batching import map_in_batches
from coins_jax.core.workflow import locks, stages
from coins_jax.core.workflow.stages import Stage

CONFIG = {"system": "coins", "identity": {"seed": 0}}


def run_all(workdir, code="v1", failing=None, redo=None, reuse=False):
    """The stages that ran, each with whether it found work of its own to go on from."""
    ran = {}

    def work(folder):
        ran[folder.name] = (folder / stages.LOGS).exists()
        (folder / stages.LOGS).touch()
        if folder.name == failing:
            raise KeyboardInterrupt
        return {}

    pipeline = [Stage(name, work) for name in "abc"]
    with stages.claim(workdir, CONFIG, "abc"):
        pending = stages.plan(workdir, pipeline, code, redo=redo, reuse=reuse)
        stages.prepare(workdir, pipeline, code, redo)
        for stage in pending:
            stages.run(workdir, stage, code)
    return ran


def test_finished_stages_are_skipped_and_an_interrupted_one_continues(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run_all(tmp_path, failing="b")
    assert run_all(tmp_path) == {"b": True, "c": False}
    assert run_all(tmp_path) == {}


def test_changed_code_needs_redo_or_reuse(tmp_path):
    run_all(tmp_path)
    with pytest.raises(UserError, match=r"code has changed.*--redo=a.*--reuse"):
        run_all(tmp_path, "v2")
    assert run_all(tmp_path, "v2", reuse=True) == run_all(tmp_path, "v2") == {}
    assert run_all(tmp_path, "v3", redo="b") == {"b": False, "c": False}
    assert [stages.read_record(tmp_path, name)["code"] for name in "abc"] == ["v1", "v3", "v3"]


def test_a_folder_of_other_things_is_left_alone(tmp_path):
    (tmp_path / "b").mkdir()
    with pytest.raises(UserError, match="holds b but no run"):
        run_all(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["b"]


def test_a_workdir_in_use_is_refused(tmp_path):
    with stages.claim(tmp_path, CONFIG, ()), pytest.raises(UserError, match="in use"):
        run_all(tmp_path)


def test_a_later_format_is_refused(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(UserError, match="format version 99"):
        run_all(tmp_path)


def doubled(items, work=lambda batch: None, **options):
    def double(batch, rows):
        assert len(batch) <= rows
        work(batch)
        return [text * 2 for text in batch]

    return map_in_batches(double, items, size=len, bar=tqdm(disable=True), **options)


@given(st.lists(st.text()), st.integers(1, 9))
def test_batches_go_by_size_and_results_come_back_in_order(items, batch_size):
    seen = []
    assert doubled(items, seen.extend, batch_size=batch_size) == [text * 2 for text in items]
    assert seen == sorted(items, key=len)


def doubled_in_shards(items, folder, work, batch_size):
    def double(batch, rows):
        work(batch)
        return [text * 2 for text in batch]

    return shards.map_items(double, items, folder, size=len, batch_size=batch_size, unit="text")


def test_shards_outlast_a_stop_and_a_damaged_one_is_made_again(tmp_path):
    items, seen = ["ccc", "é\u2028", "a", "dddd", "eeeee"], []

    def stop_at_the_second(batch):
        if "ccc" in batch:
            signal.raise_signal(signal.SIGTERM)

    with hosts.catching_sigterm(), pytest.raises(Stopped):
        doubled_in_shards(items, tmp_path, stop_at_the_second, 2)
    flip_a_byte(tmp_path / "000000002.json")
    want = [text * 2 for text in items]
    assert doubled_in_shards(items, tmp_path, seen.extend, 3) == want
    assert seen == ["a", "é\u2028", "eeeee"]
    assert doubled_in_shards(items, tmp_path, pytest.fail, 3) == want


def test_a_finished_stage_keeps_only_its_last_best_checkpoint(tmp_path):
    def work(folder):
        for name in ("best/9", "best/10", "latest/10", "shards/x", "logs"):
            (folder / name).mkdir(parents=True)
        return {}

    stages.run(tmp_path, Stage("a", work), "v1")
    left = {str(path.relative_to(tmp_path / "a")) for path in (tmp_path / "a").rglob("*")}
    assert left == {"best", "best/10", "logs", "stage.json"}


def test_a_buckets_lease_is_refused_while_renewed_and_taken_over_after(monkeypatch):
    monkeypatch.setattr(locks, "LEASE_SECONDS", 1.2)
    workdir = epath.Path("gs://bucket/run")
    with bucket.serve() as server:
        with locks.exclusive(workdir), pytest.raises(UserError, match="in use"):
            locks.exclusive(workdir).__enter__()
        assert not server.objects
        server.objects["run/.lock"] = b"of a killed run", 999
        with locks.exclusive(workdir):
            assert server.objects["run/.lock"][1] != 999
