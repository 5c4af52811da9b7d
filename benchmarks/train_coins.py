"""A step of COINS's joint training, beside the same step in Hugging Face PyTorch."""

import functools
import itertools
from collections.abc import Mapping, Sequence

import numpy as np
import peers
import torch
from contest import Contest, Runner
from inputs import DEVICE, Inputs, at_least

from coins_jax.core.batching import batch_indices, windows
from coins_jax.data.glucose import read_annotations
from coins_jax.data.splits import SAMPLE
from coins_jax.layouts import PAD
from coins_jax.packing import Example, Pair


def train_coins(inputs: Inputs) -> Contest:
    run, params = inputs.gpt2()
    training, names = run.settings.training, ("rule", "sentence")
    # GLUCOSE's rule sets stand in for silver rules, which have their form.
    found = read_annotations(inputs.path("glucose/gpt2_dev", SAMPLE / "rules.csv"), "general")
    sets = iter(at_least(512, ((a.effect, a.cause) for a in found if a.effect and a.cause)))
    items = [
        run.sequencer.joint_examples(s, [next(sets), next(sets)]) for s in inputs.stories[:256]
    ]
    trainer = run.trainer(items, items[:1], training, 0)
    state = trainer.start(dict.fromkeys(names, params))

    def examples(number: int, name: str) -> list[Example]:
        chosen = batch_indices(len(items), training.batch_size, 0, number)
        return [example for at in chosen for example in items[at][name]]

    def ours(number: int) -> float:
        nonlocal state
        state, losses = trainer.advance(state, number)
        return sum(map(float, losses.values()))

    def settings() -> Mapping[str, Runner]:
        models = {name: peers.torch_gpt2(run.config, params).train() for name in names}
        bodies = {name: peers.compiled(model.transformer) for name, model in models.items()}
        optimizers = {
            name: torch.optim.Adam(model.parameters(), training.learning_rate, fused=True)
            for name, model in models.items()
        }

        def peer(dtype: torch.dtype, size: int, number: int) -> float:
            total = 0
            for name, model in models.items():
                pairs = [pair for example in examples(number, name) for pair in example]
                pairs.sort(key=lambda pair: len(pair.prompt) + len(pair.target))
                targets = sum(len(pair.target) for pair in pairs)
                for part in windows(pairs, size):
                    with peers.precision(dtype):
                        loss = _nll(bodies[name], model.lm_head, part) / targets
                    loss.backward()
                    total += loss.detach()
                torch.nn.utils.clip_grad_norm_(model.parameters(), training.clip_norm, foreach=True)
                optimizers[name].step()
                optimizers[name].zero_grad()
            return float(total)

        sizes = (4, 16) if DEVICE == "cuda" else (2, 4)
        return {
            f"{dtype}, {size} sequences a pass": functools.partial(peer, dtype, size)
            for dtype, size in itertools.product(peers.dtypes(), sizes)
        }

    def compare(mine: float, theirs: float) -> str:
        return f"first loss {mine:.2f} against {theirs:.2f}, under other dropout masks"

    return Contest(
        "stories/s",
        training.batch_size,
        2,
        ours,
        settings,
        compare,
        lambda n: trainer.work(n)[1],
        trains=True,
    )


def _nll(body: torch.nn.Module, head: torch.nn.Module, pairs: Sequence[Pair]) -> torch.Tensor:
    """Padding on the right needs no mask, and the peer too takes logits only at targets."""
    tokens = peers.padded([np.concatenate(pair)[:-1] for pair in pairs]).clamp(min=0)
    labels = peers.padded([np.append(np.full(len(p.prompt) - 1, PAD), p.target) for p in pairs])
    states = body(tokens, use_cache=False).last_hidden_state
    logits = head(states[labels >= 0])
    return torch.nn.functional.cross_entropy(logits, labels[labels >= 0], reduction="sum")
