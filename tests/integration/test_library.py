"""A library call leaves its host process alone, and takes what programs really pass."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import coins_jax
import erec_jax

STORY = "Ann baked a cake. It smelled good. [MASK] Everyone asked for more."
QUESTION = {
    "premise": "It fell.",
    "choice1": "It broke.",
    "choice2": "It sang.",
    "asks_for": "effect",
}
HOST = """
import logging, os, signal, sys, threading
import jax
import coins_jax, erec_jax
from coins_jax.core import heap

def state():
    daemons = [thread for thread in threading.enumerate() if thread.daemon]
    return [*logging.root.handlers], daemons, os.environ.get("XLA_FLAGS"), {**jax.config.values}

def refuse(*_):
    raise AssertionError("the process was changed")

before, signal.signal, heap.keep_freed_memory = state(), refuse, refuse
coins_jax.load(sys.argv[1], dtype="float32").complete(sys.argv[3])
(config := erec_jax.get_config("tiny")).dtype = "float32"
erec_jax.train(config, sys.argv[2], redo="evaluation")
assert state() == before, [pair for pair in zip(state(), before) if pair[0] != pair[1]]
"""


@pytest.fixture(scope="module")
def writer(tiny_run):
    return coins_jax.load(tiny_run("coins").workdir)


@pytest.fixture(scope="module")
def chooser(tiny_run):
    return erec_jax.load(tiny_run("erec").workdir)


def test_the_host_process_is_left_alone(copy_of):
    command = [sys.executable, "-c", HOST, copy_of("coins"), copy_of("erec"), STORY]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_loaded_model_outlasts_its_folder(copy_of, tmp_path, monkeypatch, writer, chooser):
    copy_of("coins"), copy_of("erec"), monkeypatch.chdir(tmp_path)
    first, second = coins_jax.load("coins"), erec_jax.load("erec")
    os.chdir("..")
    assert first.rules("It fell. It broke.", 1) == writer.rules("It fell. It broke.", [1])
    shutil.rmtree(tmp_path / "coins"), shutil.rmtree(tmp_path / "erec")
    assert first.complete(STORY) == writer.complete(STORY)
    assert second.predict(QUESTION) == chooser.predict(QUESTION)


@pytest.mark.parametrize("empty", [np.nan, None, pd.NA, np.float32("nan")])
def test_a_data_frames_empty_cell_is_empty(writer, chooser, empty):
    assert chooser.predict(QUESTION | {"choice3": empty, "id": empty}) == chooser.predict(QUESTION)
    texts = ["Ann baked a cake.", "It smelled good.", empty, empty, "Everyone asked for more."]
    row = {f"sentence{n}": text for n, text in enumerate(texts, 1)} | {"id": empty, "rules": empty}
    for story in (row, {"story": np.array(texts, object)}, pd.Series(row)):
        assert writer.complete(story) == writer.complete(STORY)
    assert writer.complete(pd.DataFrame([row])) == [writer.complete(STORY)]


@pytest.mark.parametrize(
    ("story", "options"),
    [
        (STORY + "\ud83d", {}),
        (STORY, {"effect": {3: "\udc80"}}),
        (STORY, {"effect": {"9" * 5000: "A"}}),
        ({"story": STORY, "id": 10**5000}, {}),
        (STORY, {"temperature": 1e39}),
        (STORY, {"seed": 10**5000}),
        (None, {}),
    ],
    ids=range(7),
)
def test_odd_values_are_the_users_fault(writer, story, options):
    with pytest.raises(coins_jax.UserError) as error:
        writer.complete(story, **options)
    assert len(str(error.value).encode()) < 200
