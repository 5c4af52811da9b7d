"""Sentences, words, tokenizers, and when two texts count as the same."""
