"""A story written as one line of text, with `[MASK]` where sentences are missing."""

import re

from coins_jax.core.errors import UserError
from coins_jax.core.io.prose import unquoted
from coins_jax.core.text.sentences import Break, clean, ends_sentence, split_into, split_sentences

MASK = re.compile(r"\[\s*mask(?![a-z])([^\[\]]*\]?)\.?", re.I)
LONGEST_GAP, MOST_MISSING = 100, 1000

_SIZE = re.compile(r"\s*(?::\s*0*([0-9]{1,3})\s*)?\]")
_CELL_BORDER = re.compile(r'[.!?\]]"?[,;|]"?[A-Z\[]')


def parse_masked(text: str, where: str) -> tuple[list[str], list[int]]:
    """The sentences and the missing slots of `GIVEN` or `GIVEN<tab>GOLD`."""
    given, _, gold = text.strip().partition("\t")
    if MASK.search(gold) or "\t" in gold.strip() or _CELL_BORDER.search(given):
        raise UserError(
            f"{where}: a story with [MASK] is split into cells; put spaces between its sentences, "
            "and one tab before the missing ones if you give them"
        )
    # The format has no quoting, but a spreadsheet that saves it adds some.
    if unquoted(given) != given or '""' in gold:
        given, gold = unquoted(given), unquoted(gold)
    parts = [clean(part) for part in MASK.split(given)]
    passages, sizes = parts[::2], [_gap_size(suffix, where) for suffix in parts[1::2]]
    if sum(sizes) > MOST_MISSING:
        raise UserError(f"{where}: over {MOST_MISSING:,} missing sentences; ask for fewer")
    # The published lines have two sentences before the gap and one after, however punctuated.
    # A count of 0 promises nothing.
    is_published = bool(gold) and parts[1::2] == ["]"]
    counts = (2, 1) if is_published else (0,) * len(passages)
    first, *rest = (
        split_into(*pair, Break.POSSIBLE) for pair in zip(passages, counts, strict=True)
    )

    sentences, missing = first, list[int]()
    for size, following in zip(sizes, rest, strict=True):
        before = sentences[-1] if sentences else ""
        if before and not ends_sentence(before) and following and following[0][0].islower():
            raise UserError(f"{where}: [MASK] is inside a sentence; put it between sentences")
        missing += range(len(sentences), len(sentences) + size)
        sentences += [""] * size + following
    if gold:
        answers = split_into(gold, len(missing))
        if len(answers) != len(missing):
            raise UserError(
                f"{where}: {len(missing)} sentences are missing but {len(split_sentences(gold))} "
                "follow the tab; write [MASK:n] for a gap of n sentences"
            )
        for slot, answer in zip(missing, answers, strict=True):
            sentences[slot] = answer
    return sentences, missing


def _gap_size(suffix: str, where: str) -> int:
    match = _SIZE.fullmatch(suffix)
    size = int(match[1] or 2) if match else 0
    if not 1 <= size <= LONGEST_GAP:
        raise UserError(
            f"{where}: cannot read [MASK{suffix:.20}; write [MASK] for two missing sentences "
            f"or [MASK:n] for n, from 1 to {LONGEST_GAP}"
        )
    return size
