"""COINS's beam search and train step, and the same work in Hugging Face PyTorch."""

import copy
import dataclasses
import functools
import itertools
import timeit
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np
import torch
import transformers
from contest import Contest

from coins_jax import gpt2, layouts, pretrained
from coins_jax.core import runtime
from coins_jax.core.batching import batch_indices
from coins_jax.core.mesh import make_mesh
from coins_jax.core.trainer import Hardware, Trainer
from coins_jax.data.glucose import read_annotations
from coins_jax.data.stories import read_stories
from coins_jax.packing import Pair
from coins_jax.recursion import write
from coins_jax.sequences import Sequencer
from coins_jax.settings import Settings
from coins_jax.training import language_task

PROMPTS, NEW_TOKENS = 32, 24
DEVICE = "cuda" if jax.default_backend() == "gpu" else "cpu"


class Workbench:
    """The default settings, real weights and real text that both contests use."""

    def __init__(self, settings: Settings, data: Path):
        self.settings, self.data, self.found = settings, data, pretrained.find(settings.model)
        dtype = runtime.resolve_dtype(settings.dtype)
        self.config = dataclasses.replace(self.found.config, dtype=dtype)
        self.sequencer = Sequencer(self.found.vocabulary, settings.limits)
        self.stories = read_stories(str(data / "nsc/test_MASK_baseline.txt"))

    def peer_model(self) -> transformers.GPT2LMHeadModel:
        model = transformers.GPT2LMHeadModel.from_pretrained(self.settings.model)
        mean = model.lm_head.weight.detach().mean(0)
        model.resize_token_embeddings(self.config.vocab_size, mean_resizing=False)
        model.lm_head.weight.data[list(self.sequencer.marks.added)] = mean
        return model.to(DEVICE)


def peer_dtypes() -> list[torch.dtype]:
    """Emulated bfloat16 can be a hundred times slower than float32; it then sits out."""

    def seconds(dtype: torch.dtype) -> float:
        matrix = torch.ones(512, 512, dtype=dtype, device=DEVICE)
        return min(timeit.repeat(lambda: (matrix @ matrix)[0, 0].item(), number=1))

    return [torch.float32] + [torch.bfloat16] * (
        seconds(torch.bfloat16) < 2 * seconds(torch.float32)
    )


def padded(sequences: Sequence[np.ndarray], side: str) -> torch.Tensor:
    tensors = [torch.tensor(sequence, dtype=torch.long) for sequence in sequences]
    return torch.nn.utils.rnn.pad_sequence(tensors, True, layouts.PAD, side).to(DEVICE)


def end_at(length: int, end: int, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    """Closes the peer's beams at the limit as ours are closed: by `end`, at its probability."""
    if input_ids.shape[1] + 1 < length:
        return scores
    return scores.masked_fill(torch.arange(scores.shape[1], device=DEVICE) != end, -torch.inf)


def beam(bench: Workbench) -> Contest:
    sequencer, width = bench.sequencer, bench.settings.limits.beam
    # With a banned token as the end, every sequence on both sides runs to the limit.
    marks = dataclasses.replace(sequencer.marks, end=sequencer.marks.eos)
    model = gpt2.for_decoding(bench.config, bench.found.params())

    def prompts(number: int) -> list[np.ndarray]:
        views = [sequencer.view(s, s.missing) for s in bench.stories[number * PROMPTS :][:PROMPTS]]
        return sorted((sequencer.rule_prompt(view, 1, 0) for view in views), key=len)

    def ours(number: int) -> list[list[int]]:
        batch = layouts.stack(prompts(number), (PROMPTS, 128))
        # The last new token is the end.
        return write(model, batch, marks, limit=NEW_TOKENS - 1, beam=width, rules=False).tolist()

    def peer(model: transformers.GPT2LMHeadModel, size: int, number: int) -> list[list[int]]:
        outputs, waiting = [], prompts(number)
        for start in range(0, PROMPTS, size):
            ids = padded(waiting[start : start + size], "left")
            with torch.inference_mode():
                output = model.generate(
                    ids.clamp(min=0),
                    attention_mask=(ids >= 0).long(),
                    num_beams=width,
                    max_new_tokens=NEW_TOKENS,
                    min_new_tokens=NEW_TOKENS - 1,
                    suppress_tokens=[token for token in marks.added if token != marks.end],
                    eos_token_id=marks.end,
                    logits_processor=[
                        functools.partial(end_at, ids.shape[1] + NEW_TOKENS, marks.end)
                    ],
                    pad_token_id=marks.end,
                )
            outputs += output[:, ids.shape[1] :].tolist()
        return outputs

    def compare(mine: list[list[int]], theirs: list[list[int]]) -> str:
        same = sum(a == b[:-1] for a, b in zip(mine, theirs, strict=True))
        return f"{same} of {PROMPTS} outputs equal the peer's in float32"

    exact = bench.peer_model().eval()
    models = {dtype: copy.deepcopy(exact).to(dtype) for dtype in peer_dtypes()}
    peers = {
        f"{dtype}, batches of {size}": functools.partial(peer, model, size)
        for (dtype, model), size in itertools.product(models.items(), (32, 16, 8))
    }
    return Contest("prompts/s", PROMPTS, 2, ours, peers, compare)


def train_coins(bench: Workbench) -> Contest:
    settings, sequencer, training = bench.settings, bench.sequencer, bench.settings.training
    # GLUCOSE's rule sets stand in for silver rules, which have their form.
    annotations = read_annotations(str(bench.data / "glucose/gpt2_dev"), settings.rules)
    sets = iter([(each.effect, each.cause) for each in annotations if each.effect and each.cause])
    items = [sequencer.joint_examples(s, [next(sets), next(sets)]) for s in bench.stories[:256]]
    task = language_task(
        items,
        items[:1],
        bench.config,
        sequencer.marks,
        training,
        added_token_boost=settings.added_token_boost,
        seed=0,
    )
    params = dict.fromkeys(items[0], bench.found.params())
    trainer = Trainer(task, params, Hardware(make_mesh(settings.mesh)))
    state = trainer.start(params)

    def ours(number: int) -> float:
        nonlocal state
        state, losses = trainer.advance(state, number)
        return sum(map(float, losses.values()))

    models = {name: bench.peer_model().train() for name in params}
    optimizers = {
        name: torch.optim.Adam(model.parameters(), training.learning_rate, fused=True)
        for name, model in models.items()
    }

    def peer(dtype: torch.dtype, size: int, number: int) -> float:
        total = 0.0
        chosen = batch_indices(len(items), training.batch_size, 0, number)
        for name, model in models.items():
            pairs = [pair for at in chosen for example in items[at][name] for pair in example]
            pairs.sort(key=lambda pair: len(pair.prompt) + len(pair.target))
            targets = sum(len(pair.target) for pair in pairs)
            for start in range(0, len(pairs), size):
                with torch.autocast(DEVICE, torch.bfloat16, enabled=dtype == torch.bfloat16):
                    loss = peer_nll(model, pairs[start : start + size]) / targets
                loss.backward()
                total += loss.item()
            torch.nn.utils.clip_grad_norm_(model.parameters(), training.clip_norm, foreach=True)
            optimizers[name].step()
            optimizers[name].zero_grad()
        return total

    def compare(mine: float, theirs: float) -> str:
        return f"first loss {mine:.2f} against {theirs:.2f}, under different dropout masks"

    peers = {
        f"{dtype}, {size} sequences a pass": functools.partial(peer, dtype, size)
        for dtype, size in itertools.product(peer_dtypes(), (2, 4, 8))
    }
    return Contest("stories/s", training.batch_size, 2, ours, peers, compare)


def peer_nll(model: transformers.GPT2LMHeadModel, pairs: Sequence[Pair]) -> torch.Tensor:
    """Padding on the right needs no mask, and the peer too takes logits only at targets."""
    inputs = padded([np.concatenate(pair)[:-1] for pair in pairs], "right").clamp(min=0)
    skipped = [np.full(len(pair.prompt) - 1, layouts.PAD) for pair in pairs]
    labels = padded([np.append(s, p.target) for s, p in zip(skipped, pairs, strict=True)], "right")
    states = model.transformer(inputs, use_cache=False).last_hidden_state
    logits = model.lm_head(states[labels >= 0])
    return torch.nn.functional.cross_entropy(logits, labels[labels >= 0], reduction="sum")
