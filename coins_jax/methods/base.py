"""What the pipeline asks of a story system, and the records it gets back."""

import abc
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, NotRequired, TypedDict

import jax
import numpy as np
from etils.epath import Path
from jaxtyping import Float, PyTree

from coins_jax import gpt2
from coins_jax.core import files, hosts, stages
from coins_jax.core.errors import UserError
from coins_jax.core.stages import Stage
from coins_jax.core.statistics import Section
from coins_jax.data.records import Story
from coins_jax.data.splits import Corpus
from coins_jax.run import Run, Start
from coins_jax.settings import AFTER_TRAINING
from coins_jax.training import LanguageLoss

RESOURCES = Path("resources", "resources.json")
# Each story's summed negative log-likelihood, and its number of tokens.
Likelihoods = Float[np.ndarray, "stories 2"]


class Step(TypedDict):
    effect: list[str]
    cause: list[str]
    sentence: str
    # Of the sentence in the story, from 1.
    position: int
    # The sentence reached the length limit, and may have been cut short there.
    truncated: bool


class Completion(TypedDict):
    id: str
    story: list[str]
    generated: list[str]
    steps: list[Step]
    # With `n_best` or sampling: the written sentences' mean log-probability, and the runners-up.
    score: NotRequired[float]
    alternatives: NotRequired[list["Completion"]]
    # On request: Mem_IR's states [steps, 2 * limits.rules, width], and where they hold a token.
    memory: NotRequired[np.ndarray]
    memory_mask: NotRequired[np.ndarray]


def to_completion(story: Story, steps: Sequence[Step]) -> Completion:
    generated = [step["sentence"] for step in steps]
    written = dict(zip(story.missing, generated, strict=True))
    sentences = [written.get(slot, text) for slot, text in enumerate(story.sentences)]
    return Completion(id=story.id, story=sentences, generated=generated, steps=list(steps))


class Outputs(NamedTuple):
    """What a system, or a variant of it, offers for scoring."""

    completions: Sequence[Completion]
    # For each kind of perplexity. Its name starts with "ppl".
    likelihoods: Mapping[str, Likelihoods]


class Method(abc.ABC):
    # The stage that trains the final models, their names, and the one that writes sentences.
    stage: ClassVar[str]
    model_names: ClassVar[tuple[str, ...]]
    writer: ClassVar[str] = "sentence"
    # That stage's loss, where the models are GPT-2s and no more.
    is_gpt2: ClassVar[bool] = True
    loss: ClassVar[type[LanguageLoss]] = LanguageLoss
    # Whether it writes rules as it completes, and whether it trains an annotator.
    uses_rules: ClassVar[bool] = False
    annotates: ClassVar[bool] = False
    # The keys of `data` that it reads, of those that not all methods do.
    inputs: ClassVar[tuple[str, ...]] = ()

    def __init__(self, run: Run):
        self.run = run

    @abc.abstractmethod
    def training_stages(self, corpus: Corpus, start: Start) -> list[Stage]:
        """The stages up to the trained models. Inputs that they lack are refused here."""

    @abc.abstractmethod
    def complete(self, stories: Sequence[Story], rows: int) -> list[Completion]:
        """One batch, filled up to `rows`. Gold sentences must not be read."""

    @abc.abstractmethod
    def evidence(
        self, stories: Sequence[Story], completions: Sequence[Completion], folder: Path
    ) -> dict[str, Outputs]:
        """By section of the results, `test` first. Slow work may keep its progress in `folder`."""

    def analyses(self, corpus: Corpus) -> Callable[[Path], dict[str, Section]]:
        """The work for any sections that are not about the test stories."""
        return lambda folder: {}

    def check(self, story: Story) -> None:
        self.run.sequencer.check_window(story, self.run.config.window, rules=self.uses_rules)

    def size(self, story: Story) -> tuple[int, ...]:
        """Stories of like size are decoded together."""
        return len(story.missing), *self.run.sequencer.sizes(story.without_gold())

    def shapes(self) -> PyTree:
        """Of each final model's parameters."""
        return gpt2.shapes(self.run.config)

    def weights(self) -> int:
        """The parameters that a token passes through, for the time estimate."""
        return sum(leaf.size for leaf in jax.tree.leaves(gpt2.shapes(self.run.config)))

    def params(self, name: str, devices: Any = None) -> PyTree:
        return self.run.params(self.stage, name, devices, self.shapes())

    def required(self, key: str) -> str:
        if not (path := getattr(self.run.settings.data, key)):
            raise UserError(
                f"method={self.run.settings.method} needs data.{key}; "
                f"name its file with --config.data.{key}=PATH"
            )
        return path

    @functools.cached_property
    def resources(self) -> dict[str, Any]:
        """What the models need besides their parameters, such as a graph or a vocabulary."""
        if (found := files.read_sealed(self.run.workdir / RESOURCES)) is None:
            raise UserError(
                f"{self.run.workdir / RESOURCES} is damaged; restore it from a copy, or train "
                f"again with --redo={RESOURCES.parent}"
            )
        return found

    def resource_stage(self, make: Callable[[], dict[str, Any]]) -> Stage:
        """Stores `resources`. They are made at once, so that a fault in their inputs shows now."""
        make, name = functools.cache(make), RESOURCES.parent.name
        if not stages.is_finished(self.run.workdir, name):
            self.resources = make()

        def store(_: Path) -> dict[str, int]:
            self.resources = make()
            hosts.on_leader(lambda: files.write_sealed(self.run.workdir / RESOURCES, make()))
            return {key: len(values) for key, values in self.resources.items()}

        return Stage(name, store, ignores=("seed", "training", *AFTER_TRAINING))
