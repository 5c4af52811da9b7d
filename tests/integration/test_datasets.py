"""`tfds:NAME` against the files that it was prepared from."""

import functools
import http.server
import importlib.util
import json
import shutil
import sys
import tarfile
import threading

import numpy as np
import pytest

from coins_jax.core.errors import UserError
from coins_jax.core.io import datasets
from coins_jax.data.glucose import read_annotations
from coins_jax.data.splits import SAMPLE
from coins_jax.data.stories import read_stories
from erec_jax.data.pairs import PairStream, pair_files
from erec_jax.data.questions import question_to_json, read_questions
from erec_jax.data.splits import SAMPLE as CHOICES

tfds = pytest.importorskip(
    "tensorflow_datasets", reason="TensorFlow Datasets has no build for Python 3.15"
)
ITEM = """<copa-corpus><item id="{}" asks-for="cause" most-plausible-alternative="2">
<p>Zoë cried.</p><a1>She won.</a1><a2>She fell.</a2></item></copa-corpus>"""


@pytest.fixture(autouse=True)
def manual(tmp_path, monkeypatch):
    monkeypatch.setattr(tfds.core.constants, "DATA_DIR", str(tmp_path))
    datasets.as_file.cache_clear()

    def put(folder, file):
        (folder := tmp_path / "downloads/manual" / folder).mkdir(parents=True, exist_ok=True)
        return str(shutil.copy(file, folder))

    return put


def questions(path, task):
    return list(map(question_to_json, read_questions(path, task)))


def test_stories_by_split(manual, capsys):
    train = manual("roc_stories", SAMPLE / "train.csv")
    dev = manual("roc_stories/validation", SAMPLE / "dev.csv")
    assert read_stories("tfds:roc_stories@train") == read_stories(train)
    assert read_stories(datasets.for_split("tfds:roc_stories", "dev")) == read_stories(dev)
    assert read_stories("tfds:roc_stories@train[:3]") == read_stories(train)[:3]
    assert not capsys.readouterr().out
    with pytest.raises(UserError, match="its splits are train, validation"):
        read_stories("tfds:roc_stories")


def test_glucose_in_both_forms(manual):
    file = manual("glucose", SAMPLE / "rules.csv")
    for form in ("general", "specific"):
        assert read_annotations("tfds:glucose", form) == read_annotations(file, form)


def test_story_cloze(manual):
    file = manual("roc_story_cloze/test", CHOICES / "sct_test.csv")
    assert questions("tfds:roc_story_cloze", "sct") == questions(file, "sct")


def test_causal_bank_keeps_each_modes_direction(manual, tmp_path):
    (tmp_path / "x.txt").write_text("connective\twe left\tit rained\n")
    files = [
        manual(f"causal_bank/{mode}_mode", tmp_path / "x.txt") for mode in ("because", "therefore")
    ]
    found, wanted = (
        list(PairStream(pair_files(p), "copa")) for p in ("tfds:causal_bank", ",".join(files))
    )
    assert found == wanted == [("It rained.", "We left."), ("We left.", "It rained.")]


def test_copa_is_downloaded_and_unpacked(tmp_path, monkeypatch):
    with tarfile.open(tmp_path / "copa.tgz", "w:gz") as archive:
        for number, half in enumerate(("dev", "test")):
            (file := tmp_path / f"copa-{half}.xml").write_text(ITEM.format(number))
            archive.add(file, f"COPA-resources/datasets/{file.name}")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr(
            "erec_jax.data.builders.Copa.URL", f"http://127.0.0.1:{server.server_port}/copa.tgz"
        )
        try:
            assert questions("tfds:copa@test", "copa") == questions(str(file), "copa")
        finally:
            server.shutdown()


def test_a_catalogue_set(tmp_path, monkeypatch):
    record = {"premise": "Bo cried.", "choice1": "He won.", "choice2": "He fell."}
    record |= {"question": "cause", "label": 1, "idx": 7}
    (folder := tmp_path / "COPA").mkdir()
    for split in ("train", "val", "test"):
        (folder / f"{split}.jsonl").write_text(json.dumps(record))
    monkeypatch.setattr(tfds.download.DownloadManager, "download_and_extract", lambda *_: tmp_path)
    path = datasets.for_split("tfds:super_glue/copa", "dev")
    if not importlib.util.find_spec("tensorflow"):
        with pytest.raises(UserError, match=r"pip install tensorflow$"):
            questions(path, "copa")
        # Its builder wants no more of TensorFlow than the name of a type.
        monkeypatch.setattr("tensorflow_datasets.text.super_glue.tf", np)
    assert questions(path, "copa") == questions(str(folder / "val.jsonl"), "copa")


@pytest.mark.parametrize(
    ("name", "message"), [("glucose", "put them in .*manual/glucose"), ("nothing", "no such set")]
)
def test_what_cannot_be_prepared_is_one_line(name, message):
    with pytest.raises(UserError, match=message):
        read_stories(f"tfds:{name}")


def test_without_array_record_as_on_macos(manual, monkeypatch):
    monkeypatch.setitem(sys.modules, "array_record", None)
    train = manual("roc_stories", SAMPLE / "train.csv")
    assert read_stories("tfds:roc_stories") == read_stories(train)
    assert read_stories("tfds:roc_stories@train[2:5]") == read_stories(train)[2:5]
