# /// script
# requires-python = ">=3.12,<3.14"
# dependencies = ["gensim==4.4.0"]
# ///
"""Trains gensim's skip-gram on the walks of each job that standard input names.

gensim does not build on Python 3.14, so uv runs this script in an environment of its own.
"""

import json
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np
from gensim.models import Word2Vec


def train(folder: Path, nodes: int, from_file: bool, options: dict[str, Any]) -> Path:
    names = np.array([str(node) for node in range(nodes)], object)
    sentences = names[np.load(folder / "walks.npy")].tolist()
    source = {"sentences": sentences}
    if from_file:
        # From a file, gensim's workers need no GIL.
        (folder / "walks.txt").write_text("\n".join(map(" ".join, sentences)))
        source = {"corpus_file": str(folder / "walks.txt")}
    workers = len(os.sched_getaffinity(0))
    model = Word2Vec(**source, **options, sg=1, min_count=1, workers=workers)
    np.save(output := folder / "vectors.npy", model.wv[names])
    return output


for line in sys.stdin:
    folder, *job = json.loads(line)
    print(train(Path(folder), *job), flush=True)
