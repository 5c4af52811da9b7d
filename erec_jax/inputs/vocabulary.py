"""BERT's or RoBERTa's word pieces, with the characters that each one covers."""

import collections
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np
from jaxtyping import Int
from tokenizers import BertWordPieceTokenizer, Encoding, Tokenizer

from coins_jax.core.errors import UserError
from coins_jax.core.io.files import local
from coins_jax.core.text.tokenizing import verbatim

Ids = Int[np.ndarray, " pieces"]
SPECIAL = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
ROBERTA_SPECIAL = ("<pad>", "<unk>", "<s>", "</s>", "<mask>")


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer):
        self.tokenizer = verbatim(tokenizer)
        ids = tokenizer.get_vocab()
        self.size = max(ids.values()) + 1
        self.special = SPECIAL if "[CLS]" in ids else ROBERTA_SPECIAL
        self.cls, self.sep, self.mask = (ids[token] for token in self.special[2:])
        # RoBERTa parts two texts by a double separator, and has no second segment.
        self.middle, self.second_segment = (
            ([self.sep], 1) if self.special == SPECIAL else ([self.sep] * 2, 0)
        )

    @property
    def markers(self) -> int:
        """The tokens of a pair besides its texts."""
        return 2 + len(self.middle)

    def sides(self, first: Ids, second: Ids) -> tuple[Ids, Ids]:
        """Two texts' pieces as they stand in a pair."""
        return first, second

    def scored_at(self, first_length: int) -> int:
        """The place in a pair whose final state is pooled."""
        return 0

    @classmethod
    def load(cls, file: os.PathLike, options: Mapping[str, Any] | None = None) -> Self:
        """From tokenizer.json, or from vocab.txt and the `options` of tokenizer_config.json."""
        options = options or {}
        try:
            if str(file).endswith(".json"):
                return cls(Tokenizer.from_file(str(local(file))))
            tokenizer = BertWordPieceTokenizer(
                str(file),
                lowercase=options.get("do_lower_case", True),
                strip_accents=options.get("strip_accents"),
                handle_chinese_chars=options.get("tokenize_chinese_chars", True),
            )
            return cls(Tokenizer.from_str(tokenizer.to_str()))
        except Exception as error:  # The library raises nothing narrower.
            raise UserError(f"{file}: not BERT's tokenizer ({error}); fetch it again") from error

    @classmethod
    def learn(cls, texts: Iterable[str], size: int) -> Self:
        """The commonest words, and single characters for the rest."""
        # The library's trainer breaks ties differently in each process.
        blank = BertWordPieceTokenizer()
        words = collections.Counter(
            word
            for text in texts
            for word, _ in blank.pre_tokenizer.pre_tokenize_str(blank.normalize(text))
        )
        letters = sorted(set("".join(words)))
        pieces = [*SPECIAL, *letters, *(f"##{letter}" for letter in letters)]
        pieces += (word for word, _ in words.most_common(size))
        ids = {piece: number for number, piece in enumerate(dict.fromkeys(pieces))}
        return cls(Tokenizer.from_str(BertWordPieceTokenizer(ids).to_str()))

    def encode(self, texts: Sequence[str]) -> list[Encoding]:
        return self.tokenizer.encode_batch(texts, add_special_tokens=False)
