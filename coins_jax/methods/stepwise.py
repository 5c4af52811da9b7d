"""The control for COINS's rules: GPT-2 alone, which also writes one sentence at a time."""

from collections.abc import Sequence

from coins_jax.data.records import Story
from coins_jax.decoding.workloads import Workload, within_memory
from coins_jax.methods import costs
from coins_jax.methods.base import Completion, Step, to_completion
from coins_jax.methods.gpt2 import PlainGPT2
from coins_jax.packing import Example, Pair


class StepwiseGPT2(PlainGPT2):
    def pair(self, story: Story) -> Pair:
        """For the story's first missing sentence."""
        view = self.sequencer.view(story, story.missing)
        return self.sequencer.pair(self.sequencer.context(view), view.slots[story.missing[0]])

    def example(self, story: Story) -> Example:
        return [*map(self.pair, story.by_step())]

    def training_cost(self, stories: Sequence[Story]) -> float:
        return costs.stepwise_training(self.settings, stories)

    def searches(self, size: Sequence[int]) -> list[Workload]:
        gaps, *lengths = size
        return gaps * super().searches([1, *lengths])

    @within_memory
    def complete(self, stories: Sequence[Story], rows: int) -> list[Completion]:
        drafts = [story.without_gold() for story in stories]
        steps: list[list[Step]] = [[] for _ in stories]
        while live := [at for at, draft in enumerate(drafts) if draft.missing]:
            written = self.write([drafts[at] for at in live], rows, self.settings.limits.sentence)
            for at, tokens in zip(live, written, strict=False):
                steps[at] += self.steps(tokens, drafts[at].missing[:1])
                drafts[at] = drafts[at].with_next(steps[at][-1]["sentence"])
        return [*map(to_completion, stories, steps)]
