"""What both systems want of a tokenizer."""

from tokenizers import Tokenizer


def verbatim(tokenizer: Tokenizer) -> Tokenizer:
    """The tokenizer, set to encode all of a text and nothing more."""
    tokenizer.no_truncation()
    tokenizer.no_padding()
    # A "[SEP]" in someone's text is text, not a marker.
    tokenizer.encode_special_tokens = True
    return tokenizer
