"""The backbone's tokenizer with the added tokens: text to ids and back."""

import dataclasses
import functools
import os
from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np
from tokenizers import ByteLevelBPETokenizer, Tokenizer

from coins_jax.core.errors import UserError
from coins_jax.core.io.files import local
from coins_jax.core.text.tokenizing import verbatim
from coins_jax.layouts import Markers, Tokens, unpad

# What the families call their end-of-text token.
ENDS = "<|endoftext|>", "<|end_of_text|>", "</s>"
ADDED = [f"[{field.name.upper()}]" for field in dataclasses.fields(Markers)[1:]]


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer):
        published = tokenizer.get_vocab()
        self.published_size = max(published.values()) + 1
        self.end = next((token for token in ENDS if token in published), ENDS[0])
        tokenizer.add_special_tokens([self.end, *ADDED])
        self.tokenizer = verbatim(tokenizer)
        ids = tokenizer.get_vocab()
        self.size = max(ids.values()) + 1
        self.marks = Markers(*(ids[token] for token in (self.end, *ADDED)))
        # SentencePiece's tokenizers put a space before a text themselves.
        pieces = self.tokenizer.encode("a", add_special_tokens=False).tokens
        self._space = " " if pieces == ["a"] else ""
        self._word = functools.lru_cache(2**18)(self._encode_word)

    @classmethod
    def load(cls, *files: os.PathLike) -> Self:
        """From tokenizer.json, or from vocab.json and merges.txt."""
        try:
            if len(files) == 1:
                return cls(Tokenizer.from_file(str(local(files[0]))))
            return cls(Tokenizer.from_str(ByteLevelBPETokenizer(*map(str, files)).to_str()))
        except Exception as error:  # The library raises nothing narrower.
            raise UserError(f"{files[0]}: not a tokenizer ({error}); fetch it again") from error

    @classmethod
    def learn(cls, texts: Iterable[str], size: int) -> Self:
        learner = ByteLevelBPETokenizer()
        learner.train_from_iterator((f" {text}" for text in texts), size, show_progress=False)
        return cls(Tokenizer.from_str(learner.to_str()))

    def encode(self, text: str) -> Tokens:
        """One sentence or rule, with one leading space. No text gives no tokens."""
        # No token spans a space, and a corpus has few different words.
        words = text.split(" ") if text else []
        return np.frombuffer(b"".join(map(self._word, words)), np.int32)

    def _encode_word(self, word: str) -> bytes:
        found = self.tokenizer.encode(self._space + word, add_special_tokens=False)
        return np.array(found.ids, np.int32).tobytes()

    def literal(self, text: str) -> tuple[int, ...]:
        """With no space put before it."""
        return tuple(self.tokenizer.encode(text, add_special_tokens=False).ids)

    def texts(self) -> list[str]:
        """Of each published token, as it reads after another. The end token has none."""
        first = self.literal("a")[-1]
        pairs = [[first, token] for token in range(self.published_size)]
        return [text.removeprefix("a") for text in self.tokenizer.decode_batch(pairs)]

    def decode(self, tokens: Tokens) -> str:
        return " ".join(self.tokenizer.decode(unpad(tokens).tolist()).split())

    def join_rules(self, rules: Sequence[str]) -> Tokens:
        marker = np.int32(self.marks.rule).tobytes()
        return np.frombuffer(marker.join(self.encode(rule).tobytes() for rule in rules), np.int32)

    def decode_rules(self, tokens: Tokens) -> list[str]:
        parts = np.split(tokens, np.flatnonzero(tokens == self.marks.rule))
        return [rule for part in parts if (rule := self.decode(part))]
