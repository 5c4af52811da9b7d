"""What the pipeline asks of a story system, and the records it gets back."""

import abc
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, NotRequired, TypedDict

import jax
import numpy as np
from etils.epath import Path
from jaxtyping import Float, PyTree

from coins_jax.core.errors import UserError
from coins_jax.core.io import files
from coins_jax.core.parallel import hosts, shards
from coins_jax.core.parallel.loads import Load
from coins_jax.core.reporting.statistics import Section
from coins_jax.core.training.batching import bucket
from coins_jax.core.workflow import stages
from coins_jax.core.workflow.stages import Stage
from coins_jax.data.records import RELATIONS, Relation, Story
from coins_jax.data.splits import Corpus
from coins_jax.decoding.workloads import PROMPT, Batches, Workload
from coins_jax.inputs.sequences import Sequencer
from coins_jax.methods.annotation import Annotator
from coins_jax.methods.backbones import Backbones
from coins_jax.settings import AFTER_TRAINING, Settings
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
    # The relations whose rules the user gave, if any.
    given: NotRequired[list[Relation]]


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
    for step, sets in zip(steps, story.steered, strict=True):
        if given := [kind for kind, texts in zip(RELATIONS, sets, strict=True) if texts]:
            step["given"] = given
    generated = [step["sentence"] for step in steps]
    written = dict(zip(story.missing, generated, strict=True))
    sentences = [written.get(slot, text) for slot, text in enumerate(story.sentences)]
    return Completion(id=story.id, story=sentences, generated=generated, steps=list(steps))


class Outputs(NamedTuple):
    """What a system, or a variant of it, offers for scoring."""

    completions: Sequence[Completion]
    # For each kind of perplexity. Its name starts with "ppl".
    likelihoods: Mapping[str, Likelihoods]


class Start(NamedTuple):
    """Where training begins. Under adapters these parameters are only the trained ones."""

    pretrained: Callable[[], PyTree]
    # The `init_from` run, if it has this one's method.
    earlier: "Method | None" = None
    # That run's annotator, if this method needs one.
    annotator: Callable[[], PyTree] | None = None


class Method(abc.ABC):
    # The stage that trains the final models, their names, and the one that writes sentences.
    stage: ClassVar[str]
    model_names: ClassVar[tuple[str, ...]]
    writer: ClassVar[str] = "sentence"
    # Whether those models are backbones and no more.
    is_backbone: ClassVar[bool] = True
    # Whether it starts from a pretrained model at all.
    has_backbone: ClassVar[bool] = True
    # The loss of the final training stage.
    loss: ClassVar[type[LanguageLoss]] = LanguageLoss
    # Whether it writes rules as it completes, and whether it trains an annotator.
    uses_rules: ClassVar[bool] = False
    annotates: ClassVar[bool] = False
    # The optional keys of `data` that this method reads.
    inputs: ClassVar[tuple[str, ...]] = ()

    def __init__(self, settings: Settings, sequencer: Sequencer, backbones: Backbones):
        self.settings, self.sequencer, self.vocabulary = settings, sequencer, sequencer.vocabulary
        self.backbones, self.store = backbones, backbones.store
        self.annotator = Annotator(settings, sequencer, backbones)
        self.batches = Batches(backbones.config, settings.decode_batch_size)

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

    def load(self) -> None:
        """Reads now all that `complete` needs of the workdir."""
        return None

    def check(self, story: Story) -> None:
        self.sequencer.check_window(story, self.backbones.config.window, rules=self.uses_rules)

    def size(self, story: Story) -> tuple[int, ...]:
        """Stories of like size are decoded together."""
        return len(story.missing), *self.sequencer.sizes(story.without_gold())

    def searches(self, size: Sequence[int]) -> list[Workload]:
        """Those that complete a story of this `size`."""
        (gaps, context, _), limits = size, self.settings.limits
        limit = gaps * limits.sentence
        return [Workload(1, context - limit, bucket(context - limit, PROMPT), limits.beam, limit)]

    def batch_size(self, stories: Sequence[Story] = ()) -> int:
        """How many of `stories` this host decodes at once; without any, how many short ones."""
        shortest = 1, 2 * self.settings.limits.sentence, 0
        largest = np.max([shortest, *map(self.size, stories)], axis=0).tolist()
        return self.batches.per_host(self.searches(largest))

    def generation_load(self, stories: Sequence[Story]) -> Load:
        sizes = list(map(self.size, stories))
        return self.batches.load(sizes, self.searches, self.store.hardware.mesh.size)

    def shapes(self) -> PyTree:
        """Of each final model's parameters."""
        return self.backbones.config.shapes

    def weights(self) -> int:
        """The parameters that a token passes through, for the time estimate."""
        return sum(leaf.size for leaf in jax.tree.leaves(self.backbones.config.shapes))

    def params(self, name: str, devices: Any = None) -> PyTree:
        """A final model, whole."""
        return self.store.params(self.stage, name, self.shapes(), devices)

    def trained(self, name: str) -> PyTree:
        return self.store.trained(self.stage, name, self.shapes())

    def in_batches(
        self,
        work: Callable[[Sequence[int], int], Sequence[Completion]],
        stories: Sequence[Story],
        folder: Path,
        name: str,
    ) -> list[Completion]:
        """`work` on the stories' numbers, on all hosts, going on from the shards `name`."""
        return shards.map_items(
            work,
            range(len(stories)),
            folder / stages.SHARDS / name,
            size=lambda at: self.size(stories[at]),
            batch_size=self.batch_size(stories),
            unit="story",
        )

    def required(self, key: str) -> str:
        if not (path := getattr(self.settings.data, key)):
            raise UserError(
                f"method={self.settings.method} needs data.{key}; "
                f"name its file with --config.data.{key}=PATH"
            )
        return path

    @functools.cached_property
    def resources(self) -> dict[str, Any]:
        """What the models need besides their parameters, such as a graph or a vocabulary."""
        if (found := files.read_with_checksum(self.store.workdir / RESOURCES)) is None:
            raise UserError(
                f"{self.store.workdir / RESOURCES} is damaged; restore it from a copy, or train "
                f"again with --redo={RESOURCES.parent}"
            )
        return found

    def resource_stage(self, make: Callable[[], dict[str, Any]]) -> Stage:
        """Stores `resources`. They are made at once, so that a fault in their inputs shows now."""
        make, name = functools.cache(make), RESOURCES.parent.name
        if not stages.is_finished(self.store.workdir, name):
            self.resources = make()

        def store(_: Path) -> dict[str, int]:
            self.resources = make()
            hosts.on_leader(
                lambda: files.write_with_checksum(self.store.workdir / RESOURCES, make())
            )
            return {key: len(values) for key, values in self.resources.items()}

        ignored = "seed", "training", *AFTER_TRAINING
        return Stage(
            name, store, ignores=ignored, outputs=(RESOURCES,), verify=lambda: self.resources
        )
