"""The types of COINS's settings. Their values are in configs/coins.py."""

import dataclasses
from typing import Annotated, Literal

from coins_jax.core.configs import Amount, Count, Dtype, Range, Share
from coins_jax.core.optimizers import Training
from coins_jax.core.trainer import Machine
from coins_jax.data.records import RuleForm, Task
from coins_jax.layouts import Limits

DATA_PATHS = ("train", "dev", "test", "glucose", "rules")
INPUTS = ("model", "init_from", "data.sample", *(f"data.{name}" for name in DATA_PATHS))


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


@dataclasses.dataclass(frozen=True)
class Settings(Machine):
    method: Literal["coins", "gpt2"]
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
    annotator: Training
    training: Training
    dropout: Share
    added_token_boost: Amount
    warm_start: bool
    decode_batch_size: Count

    @property
    def annotator_beam(self) -> int:
        return self.silver_beam or self.limits.beam
