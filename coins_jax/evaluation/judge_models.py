"""The judge's pretrained models, in PyTorch. Nothing that writes or picks a story may use them."""

import functools
import importlib.util
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from coins_jax.core.errors import UserError
from coins_jax.core.training.batching import windows

INFERENCE = "MoritzLaurer/DeBERTa-v3-base-mnli-fever-anli"
LANGUAGE = "openai-community/gpt2-medium"
SIMILARITY = "sentence-transformers/all-MiniLM-L6-v2"
# BERTScore's own choice for English (Zhang et al., 2020).
OVERLAP, OVERLAP_LAYERS = "FacebookAI/roberta-large", 17
INSTALL = "pip install -c constraints.txt '.[judge]'"
# The windows of the language model and of BERTScore's, less their special tokens.
LONGEST_STORY, LONGEST_GAPS = 1023, 500
TOKENS_A_BATCH = 1024

Pair = tuple[str, str]
Sentences = tuple[str, ...]


class Inference(NamedTuple):
    """How likely the second text of a pair follows from the first, or is ruled out by it."""

    entailed: float
    contradicted: float


def is_installed() -> bool:
    return all(map(importlib.util.find_spec, ("torch", "transformers", "sentence_transformers")))


def _fetched[Loaded](load: Callable[..., Loaded], name: str, **options: Any) -> Loaded:
    try:
        return load(name, **options)
    except OSError as error:
        raise UserError(
            f"the judge needs {name}, and the Hugging Face hub did not serve it; check the network"
        ) from error


def _in_batches[Query, Answer](
    work: Callable[[list[Query]], Iterable[Answer]],
    queries: Iterable[Query],
    tokens: Callable[[Query], int],
) -> dict[Query, Answer]:
    """Each distinct query's answer. Those of like length run together."""
    import torch

    lengths, found = {query: tokens(query) for query in queries}, dict[Query, Answer]()
    waiting = sorted(lengths, key=lengths.__getitem__)
    while waiting:
        batch = next(windows(reversed(waiting), max(1, TOKENS_A_BATCH // lengths[waiting[-1]])))
        del waiting[-len(batch) :]
        with torch.inference_mode():
            found.update(zip(batch, work(batch), strict=True))
    return found


class Models:
    """Each is fetched when it is first asked. They run in float32, so all machines agree."""

    def __init__(self, inference: str = INFERENCE) -> None:
        if not is_installed():
            raise UserError(f"the judge's libraries are missing; {INSTALL}")
        import torch
        import transformers

        self._inference = inference
        self._device = "cuda" if torch.cuda.is_available() else "cpu"
        self._tokenizer = functools.cache(
            # A "[SEP]" in someone's story is text.
            lambda name: _fetched(
                transformers.AutoTokenizer.from_pretrained, name, split_special_tokens=True
            )
        )
        self._model = functools.cache(self._load)

    def _load(self, name: str, kind: str) -> Any:
        import transformers

        load = getattr(transformers, f"AutoModelFor{kind}").from_pretrained
        return _fetched(load, name, dtype="float32", use_safetensors=True).to(self._device)

    def revisions(self) -> list[str]:
        """The commit of each model, which names its folder in the hub's cache."""
        from huggingface_hub import hf_hub_download

        names = self._inference, LANGUAGE, SIMILARITY, OVERLAP
        configs = (_fetched(hf_hub_download, name, filename="config.json") for name in names)
        return [Path(config).parent.name for config in configs]

    def length(self, text: str) -> int:
        """In the tokens of the language model, which are also those of BERTScore's."""
        return len(self._tokenizer(LANGUAGE).encode(text, verbose=False))

    def inferences(self, pairs: Iterable[Pair]) -> dict[Pair, Inference]:
        tokenizer = self._tokenizer(self._inference)
        model = self._model(self._inference, "SequenceClassification")
        labels = [model.config.label2id[name] for name in ("entailment", "contradiction")]

        def infer(batch: list[Pair]) -> Iterable[Inference]:
            inputs = tokenizer(batch, padding=True, return_tensors="pt", verbose=False).to(
                self._device
            )
            return map(Inference._make, model(**inputs).logits.softmax(-1)[:, labels].tolist())

        return _in_batches(infer, pairs, lambda pair: len(tokenizer.encode(*pair, verbose=False)))

    def log_probabilities(self, texts: Iterable[Sentences]) -> dict[Sentences, float]:
        """Of each text's last sentence, after its others."""
        import torch

        tokenizer, model = self._tokenizer(LANGUAGE), self._model(LANGUAGE, "CausalLM")

        def encode(text: Sentences) -> list[list[int]]:
            return tokenizer([text[0], *(f" {sentence}" for sentence in text[1:])]).input_ids

        def of_each_sentence(batch: list[Sentences]) -> Iterable[list[float]]:
            parts = list(map(encode, batch))
            rows = [torch.tensor(np.hstack([tokenizer.bos_token_id, *each])) for each in parts]
            ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).to(self._device)
            logits = model(ids[:, :-1], use_cache=False).logits
            losses = torch.nn.functional.cross_entropy(
                logits.flatten(0, 1), ids[:, 1:].flatten(), reduction="none"
            )
            for row, lengths in zip(
                losses.view(len(ids), -1), ([*map(len, each)] for each in parts), strict=True
            ):
                yield [-part.sum().item() for part in row[: sum(lengths)].split(lengths)]

        # One pass over a text also answers for each start of it.
        texts = dict.fromkeys(texts)
        starts = {text[:end] for text in texts for end in range(1, len(text))}
        longest = (text for text in texts if text not in starts)
        found = _in_batches(of_each_sentence, longest, lambda text: sum(map(len, encode(text))))
        return {
            text[: at + 1]: each for text, values in found.items() for at, each in enumerate(values)
        }

    @functools.cached_property
    def _embedder(self) -> Any:
        from sentence_transformers import SentenceTransformer

        return _fetched(SentenceTransformer, SIMILARITY, device=self._device)

    def vectors(self, sentences: Iterable[str]) -> dict[str, Float[np.ndarray, " width"]]:
        """Of unit length."""
        distinct = list(dict.fromkeys(sentences))
        found = self._embedder.encode(distinct, normalize_embeddings=True, show_progress_bar=False)
        return dict(zip(distinct, found, strict=True))

    def bertscores(self, pairs: Sequence[Pair]) -> list[float]:
        """F1 from 0 to 100, with no weights and no rescaling. An empty text gets 0."""
        import torch

        tokenizer, encoder = self._tokenizer(OVERLAP), self._model(OVERLAP, "MaskedLM").roberta
        del encoder.encoder.layer[OVERLAP_LAYERS:]

        def embed(batch: list[str]) -> Iterable[Any]:
            spaced = [f" {text}" for text in batch]
            inputs = tokenizer(spaced, padding=True, return_tensors="pt").to(self._device)
            states = torch.nn.functional.normalize(encoder(**inputs).last_hidden_state, dim=-1)
            return (
                row[:end] for row, end in zip(states, inputs.attention_mask.sum(1), strict=True)
            )

        def f1(first: str, second: str) -> float:
            # The two special tokens can be matched, but need no match.
            cosines = states[first] @ states[second].T
            precision, recall = cosines[1:-1].amax(1).mean(), cosines[:, 1:-1].amax(0).mean()
            return float(200 * precision * recall / (precision + recall))

        texts = (text for pair in pairs for text in pair)
        states = _in_batches(embed, texts, lambda text: len(tokenizer.encode(text)))
        return [f1(*pair) if all(pair) else 0 for pair in pairs]
