"""Our sentence splitter beside other libraries', on sentences that were joined into paragraphs.

pip install blingfire pysbd sentencex spacy syntok && python benchmarks/segmenters.py
"""

import itertools
import os
from collections.abc import Callable, Iterable
from pathlib import Path

from coins_jax.core.text.sentences import clean, split_sentences
from coins_jax.data.stories import read_stories

Splitter = Callable[[str], Iterable[str]]


def splitters() -> dict[str, Splitter]:
    import blingfire
    import pysbd
    import sentencex
    import spacy
    import syntok.segmenter

    (nlp := spacy.blank("en")).add_pipe("sentencizer")
    return {
        "This project": split_sentences,
        "sentencex": lambda text: sentencex.segment("en", text),
        "spaCy's sentencizer": lambda text: (sentence.text for sentence in nlp(text).sents),
        "pySBD": pysbd.Segmenter().segment,
        "Bling Fire": lambda text: blingfire.text_to_sentences(text).split("\n"),
        "syntok": lambda text: (
            "".join(token.spacing + token.value for token in sentence)
            for paragraph in syntok.segmenter.analyze(text)
            for sentence in paragraph
        ),
    }


def treebank_paragraphs(path: Path) -> list[list[str]]:
    paragraphs: list[list[str]] = []
    for line in path.read_text().splitlines():
        if line.startswith(("# newdoc", "# newpar")):
            paragraphs.append([])
        elif line.startswith("# text = "):
            paragraphs[-1].append(clean(line.removeprefix("# text = ")))
    return list(filter(None, paragraphs))


def breaks(sentences: Iterable[str]) -> set[int]:
    """In characters other than spaces, since libraries differ in which they keep."""
    ends = {*itertools.accumulate(len("".join(text.split())) for text in sentences)}
    return ends - {0, max(ends)}


def scores(split: Splitter, paragraphs: list[list[str]]) -> str:
    """The F1 of the breaks, and the share of paragraphs that are split without a fault."""
    pairs = [(breaks(split(" ".join(gold))), breaks(gold)) for gold in paragraphs]
    f1 = 2 * sum(len(a & b) for a, b in pairs) / sum(len(a) + len(b) for a, b in pairs)
    return f"{100 * f1:.1f} | {100 * sum(a == b for a, b in pairs) / len(pairs):.1f}"


if __name__ == "__main__":
    data = Path(os.environ["COINS_JAX_DATA"])
    web = treebank_paragraphs(data / "ud/en_ewt-ud-dev.conllu")
    stories = [list(s.sentences) for s in read_stories(str(data / "rocstories_full/dev.csv"))]
    for name, split in splitters().items():
        print(f"| {name} | {scores(split, web)} | {scores(split, stories)} |")
