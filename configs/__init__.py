"""The shipped config files; installed as `coins_jax.configs`."""
