"""`tfds:NAME[@SPLIT]` as a data path: the examples as JSON lines, which every reader knows."""

import contextlib
import functools
import importlib.metadata
import importlib.util
import itertools
import json
import re
import sys
import tempfile
from collections.abc import Iterable
from typing import Any

from etils.epath import Path

from coins_jax.core.errors import UserError
from coins_jax.core.io import files

PREFIX = "tfds:"
# Builders register under their name in this group, so that only the one in use is imported.
GROUP = "coins_jax.datasets"
SPLITS = {"train": "train", "dev": "validation", "test": "test"}


def for_split(path: str, split: str) -> str:
    """The path of `data.train`, `data.dev` or `data.test`: a set's split of that name."""
    return f"{path}@{SPLITS[split]}" if path.startswith(PREFIX) and "@" not in path else path


def file_format() -> str:
    """One that TFDS reads without TensorFlow. array_record is built for Linux alone."""
    return "array_record" if importlib.util.find_spec("array_record") else "parquet"


def _plain(value: Any) -> Any:
    return value.decode() if isinstance(value, bytes) else value.tolist()


def _prepared(name: str) -> Any:
    import tensorflow_datasets as tfds

    entries = importlib.metadata.entry_points(group=GROUP, name=re.split("[/:]", name)[0])
    # TFDS does not look among its older text sets, such as super_glue, until they are imported.
    for module in [entry.module for entry in entries] or ["tensorflow_datasets.text"]:
        importlib.import_module(module)
    try:
        builder = tfds.builder(name, file_format=file_format())
    except tfds.core.DatasetNotFoundError as error:
        own = ", ".join(sorted(importlib.metadata.entry_points(group=GROUP).names))
        raise UserError(f"{PREFIX}{name}: no such set; use {own} or one of TFDS's") from error
    # TFDS reports its progress on standard output, where results go.
    with contextlib.redirect_stdout(sys.stderr):
        builder.download_and_prepare(
            download_config=tfds.download.DownloadConfig(try_download_gcs=False)
        )
    return builder


def _examples(builder: Any, split: str) -> Iterable[Any]:
    source = builder.as_data_source(split)
    if file_format() == "array_record":
        return source
    # TFDS's Parquet reader gives whole files, whatever slice the split names.
    parts = builder.info.splits[split].file_instructions
    wanted = (0 <= at - p.skip < p.take for p in parts for at in range(p.examples_in_shard))
    return itertools.compress(source, wanted)


@functools.cache
def as_file(path: str) -> Path:
    name, _, split = path.removeprefix(PREFIX).partition("@")
    file = Path(tempfile.mkdtemp(dir=files.scratch().name), re.sub(r"\W+", "-", path) + ".jsonl")
    try:
        builder = _prepared(name)
        splits = list(builder.info.splits)
        if split.partition("[")[0] not in splits + [""] * (len(splits) == 1):
            raise UserError(
                f"{path}: its splits are {', '.join(splits)}; write {PREFIX}{name}@SPLIT"
            )
        with file.open("w") as lines:
            for example in _examples(builder, split or splits[0]):
                print(json.dumps(example, default=_plain, ensure_ascii=False), file=lines)
    except UserError:
        raise
    except ImportError as error:
        if sys.version_info >= (3, 15):
            raise UserError(
                f"{path} needs TensorFlow Datasets, which has no build for Python 3.15; "
                "name the files themselves, or install '.[tfds]' under Python 3.14"
            ) from error
        needs_tensorflow = re.search(r"tensorflow\b", str(error)) is not None
        install = "tensorflow" if needs_tensorflow else "tensorflow-datasets"
        raise UserError(f"{path} needs a library that is missing; pip install {install}") from error
    except Exception as error:  # TFDS and its builders raise every kind.
        raise UserError(f"{path}: TFDS cannot prepare it: {error!s:.400}") from error
    return file
