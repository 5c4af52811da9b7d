import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tqdm import tqdm

from coins_jax.core import stages
from coins_jax.core.batching import map_in_batches
from coins_jax.core.errors import UserError
from coins_jax.core.stages import Stage

CONFIG = {"system": "coins", "identity": {"seed": 0}}


def run_all(workdir, code="v1", failing=None, redo=None, reuse=False):
    """The stages that ran, each with whether it found work of its own to go on from."""
    ran = {}

    def work(folder):
        ran[folder.name] = (folder / "work").exists()
        (folder / "work").touch()
        if folder.name == failing:
            raise KeyboardInterrupt
        return {}

    pipeline = [Stage(name, work) for name in "abc"]
    with stages.claim(workdir, CONFIG, "abc"):
        for stage in stages.plan(workdir, pipeline, code, redo=redo, reuse=reuse):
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


def test_a_journal_with_a_torn_end_is_continued(tmp_path):
    items, journal, seen = ["ccc", "é\u2028", "a", "dddd", "eeeee"], tmp_path / "journal", []
    want = doubled(items, batch_size=2, journal=journal)
    first, second, _ = journal.read_bytes().splitlines(keepends=True)
    journal.write_bytes(first + second[:5])
    assert doubled(items, seen.extend, batch_size=3, journal=journal) == want
    assert seen == ["ccc", "dddd", "eeeee"]
    assert doubled(items, pytest.fail, batch_size=3, journal=journal) == want
