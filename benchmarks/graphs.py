"""DeepWalk beside gensim's, and reading a graph beside pandas."""

import functools
import json
import subprocess
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import scipy.io
import scipy.sparse
import uv
from contest import TRIAL, Contest, Runner
from inputs import Inputs
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsRestClassifier
from threadpoolctl import threadpool_limits

from coins_jax.core.errors import UserError
from erec_jax.graph.deepwalk import random_walks
from erec_jax.graph.edge_files import read_edges
from erec_jax.graph.edges import Graph
from erec_jax.graph.embedding import embed
from erec_jax.graph.settings import Embedding
from erec_jax.graph.vectors import unit_rows

# The quickest that were found to give each side a micro-F1 of 39.5.
OURS = Embedding(walks=18, window=2, learning_rate=0.07, epochs=1)
GENSIM = Embedding(walks=28, window=2, learning_rate=0.05, epochs=1, negatives=2)
EDGES, NODES = 10_000_000, 80_000


def blogcatalog(inputs: Inputs) -> tuple[Graph, np.ndarray]:
    """The graph and each node's groups; without real data, random ones of their size."""
    if inputs.data:
        found = scipy.io.loadmat(inputs.data / "graphs/blogcatalog.mat")
        links, groups = found["network"], found["group"].toarray()
    else:
        links = scipy.sparse.random_array((10_312, 10_312), density=0.003, rng=0)
        links, groups = links + links.T, np.eye(39)[np.arange(10_312) % 39]
    return Graph([f"{n:05}" for n in range(len(groups))], scipy.sparse.csr_array(links)), groups


@threadpool_limits.wrap(limits=1)
def micro_f1(vectors: np.ndarray, groups: np.ndarray, splits: int = 3) -> float:
    """With half the nodes labelled. As is usual, each node gets as many groups as it truly has."""
    vectors, scores = unit_rows(vectors), []
    for split in range(splits):
        known, unknown = np.array_split(np.random.default_rng(split).permutation(len(groups)), 2)
        classifier = OneVsRestClassifier(LogisticRegression(C=3)).fit(vectors[known], groups[known])
        ranks = (-classifier.decision_function(vectors[unknown])).argsort(1).argsort(1)
        chosen = ranks < groups[unknown].sum(1, keepdims=True)
        scores.append(100 * (chosen * groups[unknown]).sum() / chosen.sum())
    return float(np.mean(scores))


class Gensim:
    """gensim_peer.py as a process that stays, so that no round pays for its start."""

    def __init__(self, scratch: Path):
        script = Path(__file__).with_name("gensim_peer.py")
        command = [uv.find_uv_bin(), "run", "--quiet", "--script", script]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.scratch, self.process = scratch, subprocess.Popen(command, text=True, **pipes)

    def embed(self, graph: Graph, settings: Embedding, seed: int, from_file: bool) -> np.ndarray:
        """The walks are made as ours are."""
        walks = random_walks(graph.weights, settings, np.random.default_rng(seed))
        np.save(self.scratch / "walks.npy", walks)
        options = {
            "vector_size": settings.width,
            "window": settings.window,
            "negative": settings.negatives,
            "alpha": settings.learning_rate,
            "epochs": settings.epochs,
            "seed": seed,
        }
        job = [str(self.scratch), len(graph.names), from_file, options]
        print(json.dumps(job), file=self.process.stdin, flush=True)
        if not (vectors := self.process.stdout.readline().strip()):
            raise UserError("gensim's process ended; if uv found no Python 3.13, set UV_PYTHON")
        return np.load(vectors)


def deepwalk(inputs: Inputs) -> Contest:
    graph, groups = blogcatalog(inputs)

    def settings() -> Mapping[str, Runner]:
        peer = functools.partial(Gensim(inputs.scratch).embed, graph, GENSIM)
        return {
            f"gensim, walks from {name}": functools.partial(peer, from_file=from_file)
            for name, from_file in {"lists": False, "a file": True}.items()
        }

    def compare(mine: np.ndarray, theirs: np.ndarray) -> str:
        return f"micro-F1 {micro_f1(mine, groups):.1f} against {micro_f1(theirs, groups):.1f}"

    return Contest("graphs/s", 1, lambda seed: embed(graph, OURS, seed).vectors, settings, compare)


def write_edges(path: Path, count: int, seed: int) -> None:
    """Words with Zipf's frequencies, and counts."""
    rng = np.random.default_rng(seed)
    letters = np.array(list("abcdefghijklmnopqrstuvwxyz"))
    names = pa.array(
        {"".join(rng.choice(letters, rng.integers(4, 11))): 0 for _ in range(NODES)}.keys()
    )
    causes, effects = (names.take((len(names) ** rng.random(count)).astype(int) - 1) for _ in "ab")
    table = pa.table([causes, effects, rng.geometric(0.2, count)], names=["a", "b", "c"])
    options = pyarrow.csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none")
    pyarrow.csv.write_csv(table, path, options)


def read_graph(inputs: Inputs) -> Contest:
    import pandas as pd

    paths = inputs.scratch / "trial.tsv", inputs.scratch / "edges.tsv"
    for seed, (path, count) in enumerate(zip(paths, (EDGES // 4, EDGES), strict=True)):
        write_edges(path, count, seed)

    def ours(number: int) -> tuple[np.ndarray, ...]:
        names, ends, weights = read_edges(str(paths[number != TRIAL]))
        return np.array(names, object), ends, weights

    def peer(engine: str, number: int) -> tuple[np.ndarray, ...]:
        table = pd.read_csv(
            paths[number != TRIAL], sep="\t", header=None, engine=engine, keep_default_na=False
        )
        ends, names = pd.factorize(pd.concat([table[0], table[1]]))
        return names.to_numpy(), ends.reshape(2, -1), table[2].to_numpy(float)

    def compare(mine: tuple[np.ndarray, ...], theirs: tuple[np.ndarray, ...]) -> str:
        same = (mine[0][mine[1]] == theirs[0][theirs[1]]).all(0) & (mine[2] == theirs[2])
        return f"{same.sum():,} of {EDGES:,} edges are the same"

    engines = {f"pandas, engine {name}": functools.partial(peer, name) for name in ("pyarrow", "c")}
    return Contest("million edges/s", EDGES / 1e6, ours, lambda: engines, compare)
