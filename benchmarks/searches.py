"""The peers' beam searches, from token ids to token ids: CTranslate2's, or on a GPU PyTorch's."""

import copy
import functools
import itertools
import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import peers
import torch
import transformers
from inputs import DEVICE

from coins_jax.core.training.batching import windows
from coins_jax.layouts import Tokens

# (prompts, beam, most tokens, end token, banned tokens) -> the best output, without the end token.
Search = Callable[[Sequence[Tokens], int, int, int, Sequence[int]], list[Tokens]]
WITH_GENERATE = DEVICE == "cuda"


def settings(model: transformers.GPT2LMHeadModel, scratch: Path) -> dict[str, Search]:
    return _pytorch(model.eval()) if WITH_GENERATE else _ctranslate2(model, scratch)


def _ctranslate2(model: transformers.GPT2LMHeadModel, scratch: Path) -> dict[str, Search]:
    import ctranslate2
    from ctranslate2.converters.transformers import GPT2Loader

    with torch.no_grad():
        spec, folder = GPT2Loader().get_model_spec(model), tempfile.mkdtemp(dir=scratch)
    # Each token's name is its id.
    spec.register_vocabulary(list(map(str, range(model.config.vocab_size))))
    spec.config.bos_token = spec.config.eos_token = spec.config.unk_token = "0"
    spec.validate()
    spec.optimize(quantization="float32")
    spec.save(folder)
    cores = len(os.sched_getaffinity(0))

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

    whole = ctranslate2.Generator(folder, inter_threads=1, intra_threads=cores)
    apart = ctranslate2.Generator(folder, inter_threads=cores, intra_threads=1)
    return {
        "CTranslate2, one worker, batches of 16": functools.partial(search, whole, 16),
        "CTranslate2, a worker a core, batches of 8": functools.partial(search, apart, 8),
        "CTranslate2, a worker a core, batches of 16": functools.partial(search, apart, 16),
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
