"""The types of COINS's settings. configs/coins.py gives their values."""

import dataclasses
from typing import Annotated, Literal

from coins_jax.core.configs import Adapters, Amount, Count, Dtype, Name, Positive, Range, Share
from coins_jax.core.parallel.microbatches import Machine
from coins_jax.core.training.optimizers import Training
from coins_jax.data.records import RuleForm, Task
from coins_jax.layouts import Limits, SentenceInput

# Those that only some methods read.
KNOWLEDGE_PATHS = ("conceptnet", "atomic", "omcs", "word_vectors")
DATA_PATHS = ("train", "dev", "test", "glucose", "rules", *KNOWLEDGE_PATHS)
INPUTS = ("model", "init_from", "data.sample", *(f"data.{name}" for name in DATA_PATHS))
# The keys and sections that matter to no training, and those that matter only to the last.
AFTER_TRAINING = ("analyses", "limits.repeat_penalty")
LAST_STAGE = (
    *AFTER_TRAINING,
    *("seed", "training", "warm_start", "sentence_input", "grf", "recurrent"),
)


@dataclasses.dataclass(frozen=True)
class Data:
    train: str
    dev: str
    test: str
    glucose: str
    rules: str
    sample: bool
    split_seed: Count
    held_out: Share
    max_train: Count
    max_dev: Count
    max_test: Count
    conceptnet: str
    atomic: str
    omcs: str
    word_vectors: str
    gaps: Literal["task", "anywhere"]


@dataclasses.dataclass(frozen=True)
class Analyses:
    """Further scores of a trained COINS."""

    ablations: bool = False
    other_rules: bool = False
    rule_quality: bool = False


@dataclasses.dataclass(frozen=True)
class StoryTraining(Training):
    # Steps between dev checks; 0 is an epoch.
    dev_every: Count = dataclasses.field(default=0, kw_only=True)


@dataclasses.dataclass(frozen=True)
class Knowledge(StoryTraining):
    epochs: Positive = 1
    batch_size: Positive = 10
    learning_rate: Amount = 1e-4
    weight_decay: Amount = 0.0
    clip_norm: Annotated[float, Range(1e-6)] = 1.0
    max_sentences: Count = 0


@dataclasses.dataclass(frozen=True)
class Grf:
    neighbours: Annotated[int, Range(1, 200)] = 100
    gamma: Amount = 0.5
    gate_weight: Amount = 3.0
    triple_weight: Amount = 5.0


@dataclasses.dataclass(frozen=True)
class Recurrent:
    words: Annotated[int, Range(4)] = 10_000
    embedding: Positive = 200
    width: Positive = 512
    layers: Positive = 2


@dataclasses.dataclass(frozen=True)
class Settings(Machine):
    method: Name
    task: Task
    rules: RuleForm
    model: str
    init_from: str
    seed: Count
    upstream_seed: Count
    dtype: Dtype
    data: Data
    limits: Limits
    silver_beam: Annotated[int, Range(0, 101)]
    annotator: StoryTraining
    training: StoryTraining
    dropout: Share
    adapters: Adapters
    added_token_boost: Amount
    warm_start: bool
    decode_batch_size: Count
    analyses: Analyses
    knowledge: Knowledge
    grf: Grf
    recurrent: Recurrent
    sentence_input: SentenceInput

    @property
    def annotator_beam(self) -> int:
        return self.silver_beam or self.limits.for_rules
