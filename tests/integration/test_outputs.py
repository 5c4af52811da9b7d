"""No output replaces an input or a run's own file, and a failed command changes nothing."""

import os
import subprocess
import sys

import pytest
from runs import contents

QUESTIONS = "premise,choice1,choice2,asks_for\nAnn dropped the cup.,It broke.,It sang.,effect\n"


@pytest.fixture
def here(tmp_path, monkeypatch, copy_of):
    monkeypatch.chdir(tmp_path)
    copy_of("coins"), copy_of("erec"), (tmp_path / "q").mkdir()
    for name, text in {
        "q/a.csv": QUESTIONS,
        "s.post": "A b .\tC d .\tE f .\tG h .\n",
        "s.response": "I j .\n",
        "kept": "mine",
    }.items():
        (tmp_path / name).write_text(text)
    os.link("q/a.csv", "hard"), os.symlink("kept", "link"), os.symlink("erec", "alias")
    return tmp_path


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("erec predict --model=erec --input=q --output=q/a.csv", "is read by this command"),
        ("erec predict --model=erec --input=q/a.csv --output=hard", "is read by this command"),
        ("erec events --input=q --output=q/../q/a.csv", "is read by this command"),
        ("erec graph --pairs=kept --exclude=q --output=q/a.csv", "is read by this command"),
        ("coins complete --model=coins --input=s --output=s.response", "is read by this command"),
        ("coins complete --model=coins --input=s --output=x --memory=./x", "name one file"),
        ("coins report --model=coins --output=coins/config.json", "belongs to the run"),
        ("coins report --model=coins --output=coins/silver/rules.jsonl", "belongs to the run"),
        ("erec events --input=kept --output=alias/graph/edges.tsv", "belongs to the run"),
        ("coins export --model=coins --format=orbax --output=coins/joint/x", "belongs to the run"),
        ("coins report --model=nosuch --output=link", "holds no run"),
        ("erec export --model=erec --format=huggingface --output=new/deep", "no class"),
    ],
)
def test_a_refused_command_changes_nothing(here, command, flags, message):
    before = contents(here), sorted(os.listdir())
    assert message in command(*flags.split(), status=1)
    assert (contents(here), sorted(os.listdir())) == before


def test_standard_input_is_an_input_too(here):
    with open("kept") as source:
        flags = [sys.executable, "-m", "erec_jax", "events", "--input=-", "--output=kept"]
        assert subprocess.run(flags, stdin=source, capture_output=True).returncode == 1
    assert (here / "kept").read_text() == "mine"


def test_a_replaced_file_keeps_its_mode_and_its_link(here, command):
    os.chmod("kept", 0o600)
    command("coins", "report", "--model=coins", "--output=link")
    assert os.path.islink("link") and os.stat("kept").st_mode & 0o777 == 0o600
    assert "<html" in (here / "kept").read_text()
    os.chmod("kept", 0o444)
    assert "write-protected" in command("erec", "events", "--input=q", "--output=kept", status=1)


def test_a_workdir_may_hold_the_users_own_outputs(here, command):
    for _ in range(2):
        command("coins", "report", "--model=coins", "--output=coins/mine.html")
    assert (here / "coins/mine.html").read_text() == (here / "coins/report.html").read_text()
