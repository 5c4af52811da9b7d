"""The types of EREC's settings. Their values are in configs/erec.py."""

import dataclasses
from typing import Annotated, Literal

from coins_jax.core.configs import Adapters, Amount, Count, Dtype, Name, Positive, Range, Share
from coins_jax.core.parallel.microbatches import Machine
from coins_jax.core.training.optimizers import Training
from erec_jax.data.events import TaggerName
from erec_jax.data.records import Task
from erec_jax.graph.settings import Embedding

GRAPH_PATHS = ("graph", "graph_vocabulary", "embeddings")
DATA_PATHS = ("train", "dev", "test", "choices", "pairs", "nli", *GRAPH_PATHS)
INPUTS = ("model", "init_from", "data.sample", *(f"data.{name}" for name in DATA_PATHS))

Alignment = Literal["first", "all"]
DaeLoss = Literal["softmax", "squared"]
ChoiceLoss = Literal["margin", "cross_entropy"]
Optimizer = Literal["bertadam", "adam", "adamw"]


@dataclasses.dataclass(frozen=True)
class Data:
    train: str
    dev: str
    test: str
    pairs: str
    graph: str
    graph_vocabulary: str
    embeddings: str
    sample: bool
    split: Literal["official", "7:3"]
    split_seed: Count
    fold: Count
    max_train: Count
    max_dev: Count
    max_test: Count
    max_pairs: Count
    max_graph_pairs: Count
    nli: str
    choices: str
    max_choices: Count


@dataclasses.dataclass(frozen=True)
class EncoderTraining(Training):
    optimizer: Optimizer


@dataclasses.dataclass(frozen=True)
class Pretraining(EncoderTraining):
    length: Annotated[int, Range(5)]
    dae_loss: DaeLoss
    probe_every: Count
    # CausalBERT's.
    margin: Amount


@dataclasses.dataclass(frozen=True)
class ChoiceTraining(EncoderTraining):
    # 0 follows the data.
    length: Count
    loss: ChoiceLoss
    margin: Amount
    # The share of the weights that it started from in those that it ends with.
    average: Share
    dev_every: Count = dataclasses.field(default=0, kw_only=True)


@dataclasses.dataclass(frozen=True)
class FineTuning(ChoiceTraining):
    held_out: Share


@dataclasses.dataclass(frozen=True)
class Intermediate(ChoiceTraining):
    epochs: Positive = 1
    batch_size: Positive = 32
    learning_rate: Amount = 2e-5
    weight_decay: Amount = 0.01
    clip_norm: Annotated[float, Range(1e-6)] = 1.0
    optimizer: Optimizer = "adamw"
    warmup: Share = 0.1
    length: Count = 0
    loss: ChoiceLoss = "cross_entropy"
    margin: Amount = 0.37
    average: Share = 0.5


@dataclasses.dataclass(frozen=True)
class Settings(Machine):
    method: Name
    task: Task
    model: str
    init_from: str
    seed: Count
    upstream_seed: Count
    dtype: Dtype
    tagger: TaggerName
    alignment: Alignment
    links: bool
    dropout: Share
    adapters: Adapters
    data: Data
    embedding: Embedding
    pretraining: Pretraining
    copa: FineTuning
    sct: FineTuning
    intermediate: Intermediate
    keep_head: bool
    pooling: Literal["auto", "cls", "blank"]

    @property
    def fine_tuning(self) -> FineTuning:
        return self.copa if self.task == "copa" else self.sct


# The keys that matter to no stage before fine-tuning. `held_out` makes the splits.
LAST_STAGE = (
    "seed",
    *(
        f"{task}.{field.name}"
        for task in ("copa", "sct")
        for field in dataclasses.fields(FineTuning)
        if field.name != "held_out"
    ),
)
CHOICES = "data.choices", "data.max_choices"
# Those that matter to no stage before the intermediate one.
CHOICE_STAGES = (*LAST_STAGE, "intermediate", "keep_head", *CHOICES)
