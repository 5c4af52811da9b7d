"""What a run's training starts from."""

import numpy as np
import pytest
import transformers
from etils.epath import Path
from references import saved_backbone, torch_gpt2, vocabulary

from coins_jax import methods
from coins_jax.core import config_files
from coins_jax.core.nn import parameters
from coins_jax.core.parallel.microbatches import Hardware
from coins_jax.models import pretrained
from coins_jax.pipeline.origin import find_origin
from coins_jax.settings import Settings

MARKS = vocabulary().marks


def first_vectors(model, **changes):
    """What the backbone reads for each added token before training."""
    values = config_files.read_config("coins", {"model": model, "dtype": "float32", **changes})
    settings = config_files.to_settings(Settings, "coins", values).following({})
    origin = find_origin(settings, Path("absent"), Hardware.of(settings))
    config = methods.configured(origin.architecture, settings, origin.vocabulary)
    params = parameters.overlay(pretrained.find(model).params(), origin.start.pretrained())
    vectors = config.bind(params).token_vectors(np.array(MARKS.added))
    return dict(zip(MARKS.added, np.asarray(vectors), strict=True))


@pytest.mark.parametrize(
    ("changes", "knows_words"),
    [
        ({"recipe": "paper"}, True),
        ({"recipe": "paper", "adapters.rank": 2}, True),
        ({"recipe": "paper", "method": "gpt2"}, False),
        ({"recipe": "foretell"}, False),
    ],
)
def test_the_relations_start_as_their_words_where_they_are_asked_for(
    changes, knows_words, tmp_path
):
    model = saved_backbone("llama", tmp_path)
    reference = transformers.AutoModelForCausalLM.from_pretrained(model)
    table = reference.get_input_embeddings().weight.detach().numpy()
    words = {MARKS.effect: " Effect", MARKS.cause: " Cause"} if knows_words else {}
    for mark, vector in first_vectors(model, **changes).items():
        rows = table[vocabulary().tokenizer.encode(words[mark]).ids] if mark in words else table
        np.testing.assert_allclose(vector, rows.mean(0), atol=1e-6)


def test_a_model_that_has_the_added_tokens_keeps_them(tmp_path):
    (reference := torch_gpt2()).save_pretrained(tmp_path)
    vocabulary().tokenizer.save(str(tmp_path / "tokenizer.json"))
    table = reference.get_input_embeddings().weight.detach().numpy()
    for mark, vector in first_vectors(str(tmp_path), recipe="paper").items():
        np.testing.assert_array_equal(vector, table[mark])
