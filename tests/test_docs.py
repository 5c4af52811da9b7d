"""The manual against the product."""

import json
import re
import shlex
from pathlib import Path

import pytest

from coins_jax.cli import main
from coins_jax.core.configs import read_config

ROOT = Path(__file__).parents[1]
RESULTS = (ROOT / "docs/results.md").read_text().replace("\\\n", "")
SHRUNK = [
    "--config=coins:tiny",
    "--config.data.max_train=8",
    "--config.data.max_dev=2",
    "--config.data.max_test=2",
    "--config.annotator.batch_size=600",
    "--config.training.batch_size=4",
]


@pytest.mark.parametrize("flags", re.findall(r"^python launch/train.py (.*DATA.*)", RESULTS, re.M))
def test_published_commands_run_at_tiny_size(flags, real_data, tmp_path, capsys):
    written = [flag.replace("$COINS_JAX_DATA", str(real_data)) for flag in shlex.split(flags)]
    assert main(["train", *written, *SHRUNK, f"--workdir={tmp_path}"]) == 0
    assert "bleu1" in capsys.readouterr().out
    assert json.loads((tmp_path / "results.json").read_text())["outputs"]["stories"] == 2


def test_every_setting_is_described():
    page = (ROOT / "docs/configuration.md").read_text()
    keys = {
        re.sub(r"^(annotator|training)\.", "", k) for k in read_config("coins", ROOT / "configs")
    }
    assert not [key for key in keys if f"`{key}`" not in page]
