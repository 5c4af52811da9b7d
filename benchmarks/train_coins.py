"""A step of COINS's joint training, beside the same step in Hugging Face PyTorch."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence

import jax
import numpy as np
import peers
import torch
from contest import STEPS, Contest, Runner, in_rounds, steps_of
from inputs import DEVICE, FORETELL, SMOLLM2, Inputs, at_least

from coins_jax import layouts
from coins_jax.core.configs import Adapters
from coins_jax.core.nn import parameters
from coins_jax.core.training.batching import batch_indices, windows
from coins_jax.core.training.trainer import Trainer
from coins_jax.data.glucose import read_annotations
from coins_jax.data.splits import SAMPLE
from coins_jax.inputs.sequences import Item
from coins_jax.layouts import PAD
from coins_jax.methods.base import Method
from coins_jax.packing import Example, Pair


def joint_items(inputs: Inputs, method: Method) -> list[Item]:
    """GLUCOSE's rule sets stand in for silver rules, which have their form."""
    found = read_annotations(inputs.path("glucose/gpt2_dev", SAMPLE / "rules.csv"), "general")
    sets = iter(at_least(512, ((a.effect, a.cause) for a in found if a.effect and a.cause)))
    stories = inputs.stories[:256]
    return [method.sequencer.joint_examples(story, [next(sets), next(sets)]) for story in stories]


def train_coins(inputs: Inputs, batch_size: int = 0) -> Contest:
    method, params = inputs.coins()
    training, names = method.settings.training, ("rule", "sentence")
    training = dataclasses.replace(training, batch_size=batch_size or training.batch_size)
    items = joint_items(inputs, method)
    config, trainer = (
        method.backbones.config,
        method.backbones.trainer(items, items[:1], training, 0),
    )
    trained = parameters.initialise(config.module, config, 0, params)
    params = parameters.overlay(params, trained)
    # There is no workdir to name the frozen weights.
    base = jax.device_put(parameters.select(params, parameters.frozen(config.shapes)))
    trainer = Trainer(trainer.task, trainer.models, trainer.hardware, lambda _: base)
    state = trainer.start(dict.fromkeys(names, trained))

    def examples(step: int, name: str) -> list[Example]:
        chosen = batch_indices(len(items), training.batch_size, 0, step)
        return [example for at in chosen for example in items[at][name]]

    def ours(step: int) -> Iterable[jax.Array]:
        nonlocal state
        state, losses = trainer.advance(state, step)
        return losses.values()

    def settings() -> Mapping[str, Runner]:
        models = {name: peers.torch_model(config, params).train() for name in names}
        nll = peers.compiled(_nll)
        optimizers = {
            name: torch.optim.Adam(model.parameters(), training.learning_rate, fused=True)
            for name, model in models.items()
        }

        def peer(dtype: torch.dtype, size: int, step: int) -> list[torch.Tensor]:
            total = 0
            for name, model in models.items():
                pairs = [pair for example in examples(step, name) for pair in example]
                pairs.sort(key=lambda pair: len(pair.prompt) + len(pair.target))
                targets = sum(len(pair.target) for pair in pairs)
                for part in windows(pairs, size):
                    with peers.precision(dtype):
                        loss = nll(model, *_tensors(part)) / targets
                    loss.backward()
                    total += loss.detach()
                torch.nn.utils.clip_grad_norm_(model.parameters(), training.clip_norm, foreach=True)
                optimizers[name].step()
                optimizers[name].zero_grad()
            return [total]

        sizes = [training.batch_size * n for n in (1, 2, 4)] if DEVICE == "cuda" else (2, 4)
        return {
            f"{dtype}, {size} sequences a pass": in_rounds(functools.partial(peer, dtype, size))
            for dtype, size in itertools.product(peers.dtypes(), sizes)
        }

    def compare(mine: list[float], theirs: list[float]) -> str:
        return f"first loss {sum(mine):.2f} against {sum(theirs):.2f}, under other dropout masks"

    return Contest(
        "stories/s",
        STEPS * training.batch_size,
        in_rounds(ours),
        settings,
        compare,
        lambda number: sum(trainer.work(step)[1] for step in steps_of(number)),
        trains=True,
        int8=config.int8 and config.rank > 0,
    )


def train_adapter(inputs: Inputs) -> Contest:
    changes = {"model": "HuggingFaceTB/SmolLM2-360M", "adapters": Adapters(rank=16)}
    return train_coins(dataclasses.replace(inputs, changes=FORETELL | changes, shape=SMOLLM2))


def _tensors(pairs: Sequence[Pair]) -> list[torch.Tensor]:
    """Tokens, and the places and labels of targets. Padding on the right needs no mask."""
    tokens = layouts.stack([np.concatenate(pair)[:-1] for pair in pairs]).clip(0)
    labels = layouts.stack([np.append(np.full(len(p.prompt) - 1, PAD), p.target) for p in pairs])
    return list(map(peers.on_device, (tokens, np.flatnonzero(labels >= 0), labels[labels >= 0])))


def _nll(
    model: torch.nn.Module, tokens: torch.Tensor, places: torch.Tensor, labels: torch.Tensor
) -> torch.Tensor:
    """The peer too takes logits only at targets."""
    states = model.base_model(tokens, use_cache=False).last_hidden_state
    logits = model.lm_head(states.flatten(0, 1)[places])
    return torch.nn.functional.cross_entropy(logits, labels, reduction="sum")
