"""When two texts count as the same, for keeping training and test data apart."""

import re
from collections.abc import Iterable

from coins_jax.core.io.files import hash_texts

_NOT_ALPHANUMERIC = re.compile(r"[\W_]+")


def text_key(text: str) -> str:
    """What is left of a text when case, spacing and punctuation are ignored."""
    return _NOT_ALPHANUMERIC.sub("", text.casefold())


def digests(keys: Iterable[str]) -> set[str]:
    """A run's history holds these in place of its texts."""
    return {hash_texts([key]) for key in keys}
