"""A pair as one sentence with a blank, `A, [MASK] b`, scored by how well "so" fills it."""

import functools
from typing import Any

import numpy as np
from tokenizers import Tokenizer, pre_tokenizers, processors

from erec_jax.inputs.vocabulary import Ids, Vocabulary

# What fills the blank if the second text follows, and if it does not.
CONNECTIVES = ("so", "but")


class Cloze(Vocabulary):
    def __init__(self, tokenizer: Tokenizer):
        super().__init__(Tokenizer.from_str(tokenizer.to_str()))
        ids = self.tokenizer.get_vocab()
        self._full_stop = ids.get(".")
        unknown, cls, sep, mask = self.special[1:]
        comma = "," if "," in ids else unknown
        self.middle, self.second_segment = [ids[comma], self.mask], 0
        # For those who use an export's tokenizer alone.
        self.tokenizer.post_processor = processors.TemplateProcessing(
            single=[cls, "$A", sep],
            pair=[cls, "$A", comma, mask, "$B", sep],
            special_tokens=[(token, ids[token]) for token in (cls, comma, mask, sep)],
        )
        self._in_sentence = functools.cache(self._commoner_case)
        if isinstance(self.tokenizer.pre_tokenizer, pre_tokenizers.ByteLevel):
            # Any text may follow the blank, where a word's first piece holds its space.
            self.tokenizer.pre_tokenizer.add_prefix_space = True

    def sides(self, first: Ids, second: Ids) -> tuple[Ids, Ids]:
        if len(first) > 1 and first[-1] == self._full_stop:
            first = first[:-1]
        return first, np.array([*map(self._in_sentence, second[:1]), *second[1:]], np.int32)

    def scored_at(self, first_length: int) -> int:
        return first_length + len(self.middle)

    def _commoner_case(self, piece: int) -> int:
        """Vocabularies list common pieces first: "The" is lowered, but not "Tom" or "I"."""
        text = self.tokenizer.decode([piece])
        if text == text.lower():
            return piece
        lowered = self.encode([text.lower()])[0].ids
        return min(piece, *lowered) if len(lowered) == 1 else piece

    def with_heads(self, params: dict[str, Any]) -> dict[str, Any]:
        """Published weights, with a pooler and a next-sentence head from the masked-word head."""
        encoder = {name: part for name, part in params["encoder"].items() if name != "pooler"}
        params = {name: part for name, part in params.items() if name != "next_sentence"}
        if "masked_words" not in params:
            return params | {"encoder": encoder}
        words = np.array([found.ids[0] for found in self.encode(CONNECTIVES)])
        head = {"kernel": encoder["token_table"][words].T, "bias": params["bias"][words]}
        return params | {
            "encoder": encoder | {"pooler": params["masked_words"]},
            "next_sentence": head,
        }
