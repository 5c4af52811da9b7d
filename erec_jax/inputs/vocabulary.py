"""BERT's or RoBERTa's word pieces, with the characters that each one covers."""

import collections
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Self

import numpy as np
from jaxtyping import Int
from tokenizers import BertWordPieceTokenizer, ByteLevelBPETokenizer, Encoding, Tokenizer
from tokenizers.processors import RobertaProcessing

from coins_jax.core.errors import UserError
from coins_jax.core.io.files import local, read_json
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
    def load(cls, file: os.PathLike, second: Path | None = None) -> Self:
        """From tokenizer.json, vocab.json and merges.txt, or vocab.txt and any file of options."""
        try:
            if os.path.basename(file) == "vocab.json":
                pieces = ByteLevelBPETokenizer(str(file), str(second))
                pieces.add_special_tokens(list(ROBERTA_SPECIAL))
                sep, first = ((each, pieces.token_to_id(each)) for each in ("</s>", "<s>"))
                pieces.post_processor = RobertaProcessing(sep, first, add_prefix_space=False)
                return cls(Tokenizer.from_str(pieces.to_str()))
            if str(file).endswith(".json"):
                return cls(Tokenizer.from_file(str(local(file))))
            options = read_json(second) if second else {}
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
