"""How good EREC's verbs and graph embeddings are: python benchmarks/erec_quality.py"""

import os
import typing
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.multiclass import OneVsRestClassifier
from threadpoolctl import threadpool_limits

from coins_jax.core.errors import UserError
from erec_jax.data.events import AUXILIARIES, TaggerName, find_verbs
from erec_jax.graph.edge_files import read_graph
from erec_jax.graph.embedding import embed
from erec_jax.graph.settings import Algorithm, Embedding

VERB_TAGGERS: tuple[TaggerName, ...] = "textblob", "spacy"


def verb_f1(data: Path, tagger: TaggerName) -> float:
    """F1 of (position, lemma) on the gold words of English Web Treebank's dev set."""
    blocks = (data / "ud/en_ewt-ud-dev.conllu").read_text(encoding="utf-8").strip().split("\n\n")
    rows = [[line.split("\t") for line in block.split("\n")] for block in blocks]
    sentences = [[word for word in words if word[0].isdecimal()] for words in rows]
    gold = {
        (number, at, lemma.lower())
        for number, words in enumerate(sentences)
        for at, (_, _, lemma, tag, *_) in enumerate(words)
        if tag == "VERB" and lemma.lower() not in AUXILIARIES
    }
    verbs = find_verbs([[word[1] for word in words] for words in sentences], tagger)
    found = {(number, *verb) for number, lemmas in enumerate(verbs) for verb in lemmas.items()}
    return 2 * len(gold & found) / (len(gold) + len(found))


# The matrices are so small that threads only wait for each other.
@threadpool_limits.wrap(limits=1)
def wiki_micro_f1(data: Path, algorithm: Algorithm, seed: int, splits: int) -> tuple[float, float]:
    """With half the pages labelled: over the pages that have a vector, and over all of them."""
    graph = read_graph(str(data / "graphs/Wiki_edgelist.txt"))
    found = embed(graph, Embedding(algorithm=algorithm), seed)
    classes = dict(np.loadtxt(data / "graphs/wiki_labels.txt", str))
    labels = np.array([classes[name] for name in found.names])
    scores = []
    for split in range(splits):
        known, unknown = np.array_split(
            np.random.default_rng([seed, split]).permutation(len(labels)), 2
        )
        # Vectors of unit length need less regularisation than the default; the known half decides.
        classifier = GridSearchCV(
            OneVsRestClassifier(LogisticRegression()), {"estimator__C": [1, 10, 100]}, cv=KFold(3)
        ).fit(found.vectors[known], labels[known])
        # With one class a page, micro-F1 is accuracy.
        scores.append(100 * classifier.score(found.vectors[unknown], labels[unknown]))
    # A page without a vector counts as wrong.
    return float(np.mean(scores)), float(np.mean(scores)) * len(labels) / len(classes)


def main() -> None:
    data = Path(os.environ["COINS_JAX_DATA"])
    for tagger in VERB_TAGGERS:
        try:
            print(f"{tagger}: verb F1 {verb_f1(data, tagger):.3f}")
        except UserError as error:
            print(f"{tagger}: not measured ({error})")
    for algorithm in typing.get_args(Algorithm):
        embedded, of_all = np.transpose([wiki_micro_f1(data, algorithm, s, 5) for s in range(3)])
        print(
            f"{algorithm}: micro-F1 {embedded.mean():.1f}, by seed {embedded.round(1)}; "
            f"{of_all.mean():.1f} of all pages"
        )


if __name__ == "__main__":
    main()
