"""A setting has one default, and what the user sets wins over it."""

import pytest

import coins_jax.cli
import erec_jax
from coins_jax.core.workflow.pipeline import Pipeline


@pytest.fixture
def settings(monkeypatch, tmp_path):
    """What `train` would store for a config."""
    monkeypatch.setattr(Pipeline, "execute", lambda self, *_, **__: self.config["settings"])
    return lambda package, config: package.train(config, tmp_path)


@pytest.mark.parametrize("epochs", [3, 1])
@pytest.mark.parametrize("method_first", [True, False])
def test_a_value_set_in_python_wins_over_the_methods(settings, epochs, method_first):
    """1 is also the default of other methods."""
    config = coins_jax.get_config(method="coins" if method_first else "ie_ga")
    changes = [{"method": "seq2seq"}, {"training.epochs": epochs}]
    for change in changes if method_first else reversed(changes):
        config.update_from_flattened_dict(change)
    found = settings(coins_jax, config)
    assert (found["training"]["epochs"], found["training"]["learning_rate"]) == (epochs, 1e-3)
    assert config.task == found["task"] == "seg"


@pytest.mark.parametrize(
    ("package", "key"),
    [
        (coins_jax, "limits.repeat_penalty"),
        (coins_jax, "limits.rule_beam"),
        (coins_jax, "dropout"),
        (erec_jax, "keep_head"),
        (erec_jax, "pooling"),
    ],
)
def test_a_config_that_lacks_a_key_gets_the_shipped_value(settings, package, key):
    config = package.get_config("tiny").unlock()
    whole = settings(package, config)
    del config[key]
    assert settings(package, config) == whole


@pytest.mark.parametrize(
    "flags",
    [
        "complete --model=m --input=a --input=b",
        "study read --study=a --study=b",
    ],
)
def test_a_repeated_flag_is_not_dropped(command, flags):
    assert "is given twice" in command("coins", *flags.split(), status=1)


def test_a_repeated_setting_is_announced(capsys):
    flags = "train --config=coins:tiny --config.seed=1 --config.seed x --dry_run"
    assert coins_jax.cli.main(flags.split()) == 1
    assert "x replaces 1\nerror: seed=x" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("given", "want"),
    [
        ({}, ("foretell", "specific")),
        ({"rules": "general"}, ("paper", "general")),
        ({"recipe": "paper"}, ("paper", "general")),
        ({"recipe": "paper", "rules": "specific"}, ("paper", "specific")),
    ],
)
def test_the_recipe_and_the_form_of_rules_follow_each_other(settings, given, want):
    (config := coins_jax.get_config("tiny")).update(given)
    found = settings(coins_jax, config)
    assert (found["recipe"], found["rules"]) == want
