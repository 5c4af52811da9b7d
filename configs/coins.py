"""COINS's settings. docs/configuration.md describes each key and the presets."""

from dataclasses import asdict

from ml_collections import ConfigDict

from coins_jax.core.config_files import apply_presets, as_defaults, scale_batch
from coins_jax.core.configs import Adapters
from coins_jax.settings import Analyses, Choice, Grf, Knowledge, Recurrent


def get_config(preset: str = "") -> ConfigDict:
    config = ConfigDict()
    config.method = "coins"  # Or a baseline of docs/baselines.md, such as gpt2.
    config.task = "nsc"  # Or seg.
    config.recipe = "auto"  # Or foretell, paper.
    config.rules = "auto"  # Or specific, general.
    config.model = "openai-community/gpt2"  # Or any GPT-2, Llama or Qwen2.
    config.init_from = ""
    config.seed = 0
    config.upstream_seed = 0
    config.dtype = "auto"

    config.data = {
        "train": "",
        "dev": "",
        "test": "",
        "glucose": "",
        "rules": "",
        "conceptnet": "",
        "atomic": "",
        "omcs": "",
        "word_vectors": "",
        "sample": True,  # With no path named, use the bundled sample.
        "sample_size": 600,
        "gaps": "task",  # Or anywhere.
        "split_seed": 0,
        "held_out": 0.05,
        "max_train": 0,
        "max_dev": 0,
        "max_test": 0,
        "max_glucose": 0,
    }
    config.limits = {"sentence": 32, "rules": 32, "beam": 5, "rule_beam": 1, "repeat_penalty": 2.0}
    config.choice = asdict(Choice())
    config.silver_beam = 0  # 0 is the beam of other rules.

    optimizer = {"weight_decay": 0.0, "clip_norm": 1.0, "warmup": 0.05, "dev_every": 0}
    config.annotator = {"epochs": 2, "batch_size": 4, "learning_rate": 2e-4, **optimizer}
    config.training = {"epochs": 1, "batch_size": 4, "learning_rate": 1e-4, **optimizer}
    config.story_batches = False  # For the annotator of the paper's recipe.
    config.dropout = 0.1
    config.attention_dropout = 0.0  # Llama and Qwen2 have this in place of dropout.
    config.adapters = asdict(Adapters())
    config.added_token_boost = 10.0
    config.warm_start = True
    config.sentence_input = "full"  # Or no_rules, rules_only, no_ending, no_rules_no_ending.
    config.analyses = asdict(Analyses())

    # The baselines. A method's section of `for_method` replaces the values above.
    config.knowledge = asdict(Knowledge())
    config.grf = asdict(Grf())
    config.recurrent = asdict(Recurrent())
    recurrent = {"task": "seg", "model": "random", "dropout": 0.0}
    from_scratch = {"epochs": 20, "batch_size": 128, "clip_norm": 5.0, "warmup": 0.0}
    config.for_method = {
        "seq2seq": recurrent | {"training": from_scratch | {"learning_rate": 1e-3}},
        "ie_ga": recurrent | {"training": from_scratch | {"learning_rate": 0.1}},
    }

    # How the machine is used. These may change when a run is continued.
    config.mesh = {"data": -1, "fsdp": 1, "tensor": 1}
    config.remat = False
    config.rows_per_device = 0
    config.decode_batch_size = 0
    config.checkpoint_minutes = 10.0

    apply_presets(config, PRESETS, preset)
    return as_defaults(config)


def _smollm2(config: ConfigDict) -> None:
    config.model, config.adapters.rank = "HuggingFaceTB/SmolLM2-360M", 16
    config.annotator.epochs = 1


def _starter(config: ConfigDict) -> None:
    _smollm2(config)
    # The highest rank at which the three models fit in 10 MB. A lower one needs a higher rate.
    config.adapters.update(rank=3, boost=20.0)
    config.data.update(gaps="anywhere", sample_size=640)
    config.annotator.batch_size = 2
    config.attention_dropout = 0.1


def _paper(config: ConfigDict) -> None:
    config.recipe, config.rules, config.data.sample = "paper", "general", False
    config.limits.update(rules=128, rule_beam=0, repeat_penalty=0.0)
    config.added_token_boost = 1.0
    config.warm_start = False
    for stage in (config.annotator, config.training):
        stage.update(epochs=3, batch_size=4, learning_rate=1e-5, warmup=0.0)
    config.for_method.grf = {"training": {"batch_size": 16}}


def _large_batch(config: ConfigDict) -> None:
    for stage in (config.annotator, config.training):
        scale_batch(stage, batch=16, rate=2.5)
        stage.update(warmup=0.06, dev_every=200)


def _tiny(config: ConfigDict) -> None:
    config.model, config.data.sample_size = "random", 0
    config.limits.update(sentence=16, rules=32, beam=2)
    config.added_token_boost = 1.0
    for stage in (config.annotator, config.training, config.knowledge):
        stage.update(epochs=2, batch_size=8, learning_rate=5e-3, warmup=0.0)
    config.recurrent.update(embedding=16, width=32)
    config.for_method.seq2seq.training.update(epochs=2, batch_size=8, learning_rate=5e-3)
    config.for_method.ie_ga.training.update(epochs=2, batch_size=8)


PRESETS = {
    "smollm2": _smollm2,
    "starter": _starter,
    "paper": _paper,
    "tiny": _tiny,
    "large_batch": _large_batch,
}
