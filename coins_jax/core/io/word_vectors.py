"""Vectors in the text format of word2vec and GloVe."""

import re

import numpy as np
from jaxtyping import Float

from coins_jax.core.errors import UserError
from coins_jax.core.io import reading

_ENDS_IN_NUMBER = re.compile(r"\s-?\d*\.\d+([eE][-+]?\d+)?$")


def read_word_vectors(path: str) -> tuple[list[str], Float[np.ndarray, "names width"]]:
    file, *others = reading.data_files(path)
    if others:
        raise UserError(f"{path}: holds several files; name the one with the vectors")
    names, rows, promised, width = [], [], None, 0
    for line in reading.filled(reading.read_lines(file)):
        if not width:
            cells = line.text.split()
            if len(cells) == 2 and all(map(str.isdecimal, cells)):
                promised, width = map(int, cells)
                continue
            width = len(cells) - 1
        name, *numbers = line.text.strip(" \t").rsplit(maxsplit=width)
        try:
            rows.append(np.array(numbers, np.float32).reshape(width or 1))
        except ValueError as error:
            raise UserError(
                f"{line.where}: not a vector; write a name and {width or 'its'} numbers with "
                "spaces between them"
            ) from error
        if _ENDS_IN_NUMBER.search(name):
            raise UserError(f"{line.where}: more than {width} numbers; give every vector {width}")
        names.append(name)
    if not rows or promised not in (None, len(rows)):
        raise UserError(
            f"{path}: holds {len(rows)} vectors, not {promised or 'one or more'}; write it again"
        )
    return names, np.stack(rows)
