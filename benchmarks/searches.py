"""The peers' beam searches, from token ids to token ids: CTranslate2's, or on a GPU PyTorch's."""

import copy
import functools
import itertools
import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import peers
import torch
import transformers
from inputs import DEVICE

from coins_jax.core.nn.parameters import Params
from coins_jax.core.training.batching import windows
from coins_jax.layouts import Tokens
from coins_jax.models.backbone import BackboneConfig

# (prompts, beam, most tokens, end token, banned tokens) -> the best output, without the end token.
Search = Callable[[Sequence[Tokens], int, int, int, Sequence[int]], list[Tokens]]
WITH_GENERATE = DEVICE == "cuda"


def settings(config: BackboneConfig, params: Params, scratch: Path) -> dict[str, Search]:
    model = peers.merged_model(config, params).eval()
    return _pytorch(model) if WITH_GENERATE else _ctranslate2(model, scratch, weights(config))


def weights(config: BackboneConfig) -> str:
    """The peer's are integers if ours are."""
    return "int8" if config.int8 else "float32"


def generators(model: transformers.PreTrainedModel, scratch: Path, kind: str) -> dict[str, Any]:
    """The model in CTranslate2 with weights of this `kind`. Each token's name is its id."""
    import ctranslate2
    from ctranslate2.converters.transformers import GPT2Loader, LlamaLoader

    loader = {"gpt2": GPT2Loader, "llama": LlamaLoader}[model.config.model_type]
    with torch.no_grad():
        spec, folder = loader().get_model_spec(model), tempfile.mkdtemp(dir=scratch)
    spec.register_vocabulary(list(map(str, range(model.config.vocab_size))))
    spec.config.bos_token = spec.config.eos_token = spec.config.unk_token = "0"
    spec.config.layer_norm_epsilon = getattr(model.config, "rms_norm_eps", None)
    spec.validate()
    spec.optimize(quantization=kind)
    spec.save(folder)
    cores = len(os.sched_getaffinity(0))
    return {
        "one worker": ctranslate2.Generator(folder, inter_threads=1, intra_threads=cores),
        "a worker a core": ctranslate2.Generator(folder, inter_threads=cores, intra_threads=1),
    }


def _ctranslate2(
    model: transformers.GPT2LMHeadModel, scratch: Path, kind: str
) -> dict[str, Search]:
    def search(generator, size, prompts, beam, limit, end, banned):
        results = generator.generate_batch(
            [list(map(str, prompt)) for prompt in prompts],
            # Sorted by length, and dealt out to the workers.
            max_batch_size=min(size, -(-len(prompts) // generator.num_generators)),
            beam_size=beam,
            min_length=1,
            max_length=limit,
            end_token=[end],
            suppress_sequences=[[str(token)] for token in banned],
            include_prompt_in_result=False,
        )
        return [np.array(result.sequences_ids[0], np.int32) for result in results]

    found = generators(model, scratch, kind)
    return {
        f"CTranslate2, {kind}, {workers}, batches of {size}": functools.partial(
            search, found[workers], size
        )
        for workers, size in (("one worker", 16), ("a worker a core", 8), ("a worker a core", 16))
    }


def _pytorch(exact: transformers.GPT2LMHeadModel) -> dict[str, Search]:
    @torch.inference_mode()
    def search(model, size, prompts, beam, limit, end, banned):
        outputs = {}
        for batch in windows(sorted(range(len(prompts)), key=lambda at: len(prompts[at])), size):
            ids = peers.padded([prompts[at] for at in batch], "left")
            written = model.generate(
                ids.clamp(min=0),
                attention_mask=(ids >= 0).long(),
                num_beams=beam,
                min_new_tokens=1,
                max_new_tokens=limit,
                suppress_tokens=list(banned),
                eos_token_id=end,
                pad_token_id=end,
            )
            outputs |= dict(zip(batch, written[:, ids.shape[1] :].cpu().numpy(), strict=True))
        return [outputs[at][outputs[at] != end] for at in range(len(prompts))]

    models = {dtype: copy.deepcopy(exact).to(dtype) for dtype in peers.dtypes()}
    return {
        f"PyTorch, {dtype}, batches of {size}": functools.partial(search, model, size)
        for (dtype, model), size in itertools.product(models.items(), (128, 512))
    }
