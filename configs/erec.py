"""EREC's settings. docs/erec/configuration.md describes each key and the presets."""

import dataclasses

from ml_collections import ConfigDict

from coins_jax.core.config_files import apply_presets, as_defaults, scale_batch
from coins_jax.core.configs import Adapters
from erec_jax.graph.settings import Embedding
from erec_jax.settings import Intermediate


def get_config(preset: str = "") -> ConfigDict:
    config = ConfigDict()
    config.method = "erec"  # Or no_events, bert, causal_bert, trans_bert.
    config.task = "copa"  # Or sct.
    config.model = "FacebookAI/roberta-base"
    config.init_from = ""
    config.seed = 0
    config.upstream_seed = 0
    config.dtype = "auto"
    config.tagger = "textblob"  # Or spacy; or words, for which nouns and adjectives are events too.
    config.alignment = "first"  # Or all: the word pieces of a verb that carry its event.
    config.links = True  # The K-Encoder reads the cosines between the two texts' events.
    config.dropout = 0.1
    config.adapters = dataclasses.asdict(Adapters())
    config.pooling = "auto"  # Or cls, blank: where a pair is scored.
    config.keep_head = True  # The scorer starts as the next-sentence head.

    config.data = {
        "train": "",
        "dev": "",
        "test": "",
        "choices": "",
        "pairs": "",
        "nli": "",
        "graph": "",
        "graph_vocabulary": "",
        "embeddings": "",
        "sample": True,  # With no path named, use the bundled sample.
        "split": "official",  # Or 7:3, the paper's split of COPA.
        "split_seed": 0,
        "fold": 0,  # Which part of data.train is carved out as the test set.
        "max_train": 0,
        "max_dev": 0,
        "max_test": 0,
        "max_choices": 0,
        "max_pairs": 0,
        "max_graph_pairs": 0,
    }
    config.embedding = dataclasses.asdict(Embedding())

    shared = {"optimizer": "adamw", "warmup": 0.1, "weight_decay": 0.01, "clip_norm": 1.0}
    config.pretraining = shared | {"epochs": 1, "batch_size": 32, "learning_rate": 2e-5}
    config.pretraining.update(length=40, dae_loss="softmax", probe_every=0, margin=0.37)

    # Runs if data.choices is named.
    config.intermediate = dataclasses.asdict(Intermediate())

    # Fine-tuning takes the section that `task` names.
    shared |= {"batch_size": 20, "learning_rate": 2e-5, "length": 0}
    shared |= {"loss": "cross_entropy", "margin": 0.37, "dev_every": 0}
    config.copa = shared | {"epochs": 3, "held_out": 0.2, "average": 0.25}
    config.sct = shared | {"epochs": 2, "held_out": 0.1, "average": 0.0}

    # A method's section replaces the values above.
    published = {"optimizer": "bertadam", "learning_rate": 2e-5}
    config.for_method = {
        "causal_bert": {"pretraining": published},
        "trans_bert": {
            "task": "sct",
            "data": {"max_pairs": 0},
            "pretraining": published | {"epochs": 3, "length": 128},
            "sct": {"optimizer": "bertadam"},
        },
    }

    # How the machine is used. These may change when a run is continued.
    config.mesh = {"data": -1, "fsdp": 1, "tensor": 1}
    config.remat = False
    config.rows_per_device = 0
    config.checkpoint_minutes = 10.0

    apply_presets(config, PRESETS, preset)
    return as_defaults(config)


def _bert(config: ConfigDict) -> None:
    config.model, config.intermediate.average = "google-bert/bert-base-uncased", 0.0
    config.copa.update(batch_size=40, learning_rate=3e-5, optimizer="bertadam")
    config.copa.update(loss="margin", average=0.5)
    # AdamW's equal of TransBERT's 1e-5: BertAdam's steps are four times as long in so short a run.
    config.sct.update(epochs=3, learning_rate=4e-5)
    config.for_method.trans_bert.sct.learning_rate = 1e-5


def _paper(config: ConfigDict) -> None:
    _bert(config)
    config.data.update(sample=False, split="7:3", max_pairs=30_000)
    config.pretraining.update(optimizer="bertadam", learning_rate=5e-5, probe_every=10)
    config.pooling, config.keep_head, config.copa.average = "cls", False, 0.0
    config.copa.length, config.sct.length, config.links = 40, 128, False


def _large(config: ConfigDict) -> None:
    config.model, config.adapters.rank = "FacebookAI/roberta-large", 16


def _large_batch(config: ConfigDict) -> None:
    # COPA and Story Cloze have too few questions for larger batches.
    for stage in (config.pretraining, config.intermediate):
        scale_batch(stage, batch=4, rate=2.83)
    config.pretraining.probe_every = config.intermediate.dev_every = 50


def _tiny(config: ConfigDict) -> None:
    _bert(config)
    config.model = "random"
    config.embedding.update(width=16, samples=20_000, walks=4, epochs=1)
    special = [section.pretraining for section in config.for_method.values()]
    special.append(config.for_method.trans_bert.sct)
    for stage in (config.pretraining, config.intermediate, config.copa, config.sct, *special):
        stage.learning_rate = 1e-3


PRESETS = {
    "bert": _bert,
    "paper": _paper,
    "large": _large,
    "tiny": _tiny,
    "large_batch": _large_batch,
}
