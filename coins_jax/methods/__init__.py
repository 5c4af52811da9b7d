"""The story systems that `method` chooses among, one module each."""

from coins_jax.methods.base import Method
from coins_jax.methods.coins import Coins
from coins_jax.methods.gpt2 import PlainGPT2
from coins_jax.run import Run

METHODS: dict[str, type[Method]] = {"coins": Coins, "gpt2": PlainGPT2}


def method_of(run: Run) -> Method:
    return METHODS[run.settings.method](run)
