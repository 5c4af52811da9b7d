"""Rough costs of stages in tokens run forward, for the time estimate that a run starts with."""

from collections.abc import Sequence

from coins_jax.core.nn.work import training_cost
from coins_jax.data.records import Annotation, Story
from coins_jax.settings import Settings, StoryTraining

# Usual lengths in ROCStories and GLUCOSE.
STORY, SENTENCE, RULE, EVENT = 55, 12, 22, 8
# An optimiser's step passes over every weight several times, which takes as long as so many tokens.
UPDATE = 600
# In training, the cost of a prompt's token: only targets get the last layer and the logits.
READ = 0.65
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


def _foretells(settings: Settings) -> bool:
    return settings.recipe == "foretell"


def _training(
    settings: Settings, training: StoryTraining, read: float, targets: float, items: int
) -> float:
    """The counts are those of an epoch. An item counts once for each model."""
    rank, tokens = settings.adapters.rank, READ * read + targets
    updates = 0 if rank else items / training.batch_size
    return training.epochs * (training_cost(rank) * tokens + UPDATE * updates)


def annotator(settings: Settings, annotations: Sequence[Annotation]) -> float:
    rules = sum(len(each.effect + each.cause) for each in annotations)
    stories = {each.story.key for each in annotations}
    items = len(stories if settings.annotates_by_story else annotations)
    read, targets = items * STORY + len(annotations) * SENTENCE, rules * RULE
    if _foretells(settings):
        read, targets = items * STORY, rules * 2 * EVENT
    return _training(settings, settings.annotator, read, targets, items)


def silver(settings: Settings, stories: Sequence[Story]) -> float:
    if _foretells(settings):
        return _gaps(stories) * (STORY + EVENT * settings.annotator_beam)
    cause_sets = len(stories) * (settings.task == "nsc")
    return (_gaps(stories) + cause_sets) * _rule_search(settings, settings.annotator_beam)


def joint(settings: Settings, stories: Sequence[Story]) -> float:
    gaps, rules = _gaps(stories), _rule_tokens(settings)
    read, targets = gaps * (2 * STORY + SENTENCE + rules), gaps * (SENTENCE + rules)
    if _foretells(settings):
        read = len(stories) * 3 * STORY + gaps * 2 * (SENTENCE + EVENT)
        targets = gaps * (SENTENCE + 2 * EVENT)
    return _training(settings, settings.training, read, targets, 2 * len(stories))


def plain_training(settings: Settings, stories: Sequence[Story], reread: float = 0) -> float:
    targets = _gaps(stories) * SENTENCE
    read = len(stories) * STORY - targets + reread
    return _training(settings, settings.training, read, targets, len(stories))


def stepwise_training(settings: Settings, stories: Sequence[Story]) -> float:
    """Each further step reads the sentence before it and the ending again."""
    return plain_training(settings, stories, (_gaps(stories) - len(stories)) * 2 * SENTENCE)


def knowledge(settings: Settings, sentences: Sequence[str]) -> float:
    return _training(settings, settings.knowledge, 0, len(sentences) * SENTENCE, len(sentences))


def generation(settings: Settings, stories: Sequence[Story], *, rules: bool) -> float:
    step: float = STORY + 2 * SENTENCE * settings.limits.beam
    if rules and _foretells(settings):
        step = 3 * STORY + settings.choice.candidates * (3 * SENTENCE + 2 * EVENT)
    elif rules:
        searches = 2 if settings.task == "nsc" else 1
        step += _rule_tokens(settings) + searches * _rule_search(
            settings, settings.limits.for_rules
        )
    return _gaps(stories) * step


def scoring_share(settings: Settings, *, rules: bool) -> float:
    """Of generation: the perplexity with its rules, the oracle, and the analyses asked for."""
    if not rules:
        return 0.1
    return 0.7 + 1.4 * settings.analyses.ablations + 0.2 * settings.analyses.other_rules
