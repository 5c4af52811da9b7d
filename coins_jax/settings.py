"""The types of COINS's settings. configs/coins.py gives their values."""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from coins_jax.core.configs import Adapters, Amount, Count, Dtype, Name, Positive, Range, Share
from coins_jax.core.errors import UserError
from coins_jax.core.parallel.microbatches import Machine
from coins_jax.core.training.optimizers import Training
from coins_jax.data.records import RuleForm, Task
from coins_jax.layouts import Limits, SentenceInput

Recipe = Literal["foretell", "paper"]
# Those that only some methods read.
KNOWLEDGE_PATHS = ("conceptnet", "atomic", "omcs", "word_vectors")
DATA_PATHS = ("train", "dev", "test", "glucose", "rules", *KNOWLEDGE_PATHS)
INPUTS = (
    "model",
    "init_from",
    "data.sample",
    "data.sample_size",
    *(f"data.{name}" for name in DATA_PATHS),
)
# The keys and sections that matter to no training, and those that matter only to the last.
AFTER_TRAINING = ("analyses", "choice", "limits.repeat_penalty")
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
    sample_size: Count
    split_seed: Count
    held_out: Share
    max_train: Count
    max_dev: Count
    max_test: Count
    max_glucose: Count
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
class Choice:
    """How a step chooses among its candidates."""

    candidates: Annotated[int, Range(2, 65)] = 8
    word_penalty: Amount = 1.5
    ending_weight: Amount = 1.5
    novelty_weight: Amount = 10.0


CHOICE_KEYS = tuple(f"choice.{field.name}" for field in dataclasses.fields(Choice))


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
    recipe: Literal["auto", Recipe]
    rules: Literal["auto", RuleForm]
    model: str
    init_from: str
    seed: Count
    upstream_seed: Count
    dtype: Dtype
    data: Data
    limits: Limits
    choice: Choice
    silver_beam: Annotated[int, Range(0, 101)]
    annotator: StoryTraining
    story_batches: bool
    training: StoryTraining
    dropout: Share
    attention_dropout: Share
    adapters: Adapters
    added_token_boost: Amount
    warm_start: bool
    decode_batch_size: Count
    analyses: Analyses
    knowledge: Knowledge
    grf: Grf
    recurrent: Recurrent
    sentence_input: SentenceInput

    def following(self, stored: Mapping[str, Any]) -> Self:
        """With `auto` settled, as in the `stored` settings of any run that this goes on from."""
        if (self.recipe, self.rules) == ("foretell", "general"):
            raise UserError(
                "recipe=foretell needs specific rules; set rules=specific or recipe=paper"
            )
        usual: Recipe = "paper" if self.rules == "general" else stored.get("recipe", "foretell")
        settled = dataclasses.replace(self, recipe=usual if self.recipe == "auto" else self.recipe)
        inherited = stored.get("rules") if stored.get("recipe") == settled.recipe else None
        rules = inherited if inherited and self.rules == "auto" else settled.form
        if self.init_from and not self.adapters.rank and stored.get("adapters", {}).get("rank"):
            settled = dataclasses.replace(settled, adapters=Adapters(**stored["adapters"]))
        return dataclasses.replace(settled, rules=rules)

    @property
    def form(self) -> RuleForm:
        usual: RuleForm = "general" if self.recipe == "paper" else "specific"
        return usual if self.rules == "auto" else self.rules

    @property
    def annotates_by_story(self) -> bool:
        """Whether the annotator's batches hold whole stories, and not single annotations."""
        return self.story_batches or self.recipe == "foretell"

    @property
    def annotator_beam(self) -> int:
        return self.silver_beam or self.limits.for_rules
