"""Rough costs of stages in tokens run forward, for the time estimate that a run starts with."""

from collections.abc import Sequence

from coins_jax.core.nn.work import TRAINING_COST
from coins_jax.data.records import Annotation, Story
from coins_jax.settings import Settings

# Usual lengths in ROCStories.
STORY, SENTENCE = 55, 12
# Tokens times weights, to judge a story and its two references.
JUDGING = 2e11


def _gaps(stories: Sequence[Story]) -> int:
    return sum(len(story.missing) for story in stories)


def _rule_tokens(settings: Settings) -> float:
    """The rules of one step. A set takes about half its limit."""
    return (2 if settings.task == "nsc" else 1) * settings.limits.rules / 2


def _rule_search(settings: Settings, beam: int) -> float:
    # A beam search goes on well past the end of its best hypothesis.
    return STORY + SENTENCE + (0.8 if beam > 1 else 0.5) * settings.limits.rules * beam


def annotator(settings: Settings, annotations: Sequence[Annotation]) -> float:
    return (
        TRAINING_COST
        * settings.annotator.epochs
        * len(annotations)
        * (STORY + settings.limits.rules)
    )


def silver(settings: Settings, stories: Sequence[Story]) -> float:
    cause_sets = len(stories) * (settings.task == "nsc")
    return (_gaps(stories) + cause_sets) * _rule_search(settings, settings.annotator_beam)


def joint(settings: Settings, stories: Sequence[Story]) -> float:
    per_model = STORY + SENTENCE + _rule_tokens(settings)
    return TRAINING_COST * settings.training.epochs * _gaps(stories) * 2 * per_model


def plain_training(settings: Settings, stories: Sequence[Story]) -> float:
    return TRAINING_COST * settings.training.epochs * len(stories) * STORY


def knowledge(settings: Settings, sentences: Sequence[str]) -> float:
    return TRAINING_COST * settings.knowledge.epochs * len(sentences) * SENTENCE


def generation(settings: Settings, stories: Sequence[Story], *, rules: bool) -> float:
    step: float = STORY + 2 * SENTENCE * settings.limits.beam
    if rules:
        searches = 2 if settings.task == "nsc" else 1
        step += _rule_tokens(settings) + searches * _rule_search(
            settings, settings.limits.for_rules
        )
    return _gaps(stories) * step


def scoring_share(settings: Settings) -> float:
    """Of generation: rules for the perplexity, the oracle, and the analyses that are asked for."""
    return 0.7 + 1.4 * settings.analyses.ablations + 0.2 * settings.analyses.other_rules
