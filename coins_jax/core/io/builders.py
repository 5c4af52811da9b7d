"""What this project's TensorFlow Datasets builders share. None of them needs TensorFlow."""

import abc
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import tensorflow_datasets as tfds
from etils.epath import Path

from coins_jax.core.errors import UserError
from coins_jax.core.io import files
from coins_jax.core.io.datasets import SPLITS, file_format

Text, Texts = tfds.features.Text(), tfds.features.Sequence(tfds.features.Text())
Example = dict[str, Any]


class FromFiles(tfds.core.GeneratorBasedBuilder, skip_registration=True):  # type: ignore[call-arg]
    """Gives what the project's reader finds in the folder of its name in `manual_dir`, in order."""

    VERSION = tfds.core.Version("1.0.0")
    FEATURES: ClassVar[Mapping[str, Any]]
    HOMEPAGE: ClassVar[str]
    MANUAL_DOWNLOAD_INSTRUCTIONS = (
        "Put the publisher's files in a folder of manual_dir that is named after the set. They "
        "make the split train, except those in folders named validation and test."
    )

    def __init__(self, **options: Any):
        super().__init__(**{"file_format": file_format()} | options)

    @abc.abstractmethod
    def read(self, path: str) -> Iterator[Example]: ...

    def download(self, manager: tfds.download.DownloadManager) -> Mapping[str, Sequence[Path]]:
        """The files of each split, where `manual_dir` has none."""
        raise UserError(
            f"tfds:{self.name} cannot be downloaded; get its files at {self.HOMEPAGE} and put them "
            f"in {self._folder(manager)}"
        )

    def _folder(self, manager: tfds.download.DownloadManager) -> Path:
        # The public property refuses a folder that is empty, and does not tell its path.
        return Path(manager._manual_dir, self.name)

    def _info(self) -> tfds.core.DatasetInfo:
        return tfds.core.DatasetInfo(
            builder=self,
            description=self.__doc__,
            features=tfds.features.FeaturesDict(dict(self.FEATURES)),
            homepage=self.HOMEPAGE,
            disable_shuffling=True,
        )

    def _split_generators(self, manager: tfds.download.DownloadManager) -> dict[str, Any]:
        splits: dict[str, list[Path]] = {}
        entries = files.children(folder := self._folder(manager))
        for path in dict.fromkeys(each if each.is_dir() else folder for each in entries):
            split = path.name if path.name in SPLITS.values() else "train"
            splits[split] = [*splits.get(split, ()), path]
        found = splits or self.download(manager)
        return {split: self._generate_examples(paths) for split, paths in found.items()}

    def _generate_examples(self, paths: Sequence[Path]) -> Iterator[tuple[int, Example]]:
        return enumerate(itertools.chain.from_iterable(self.read(str(path)) for path in paths))
