"""Lists the packages, so that the top-level `configs` folder ships as `coins_jax.configs`."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["coins_jax*", "erec_jax*"]), "coins_jax.configs"],
    package_dir={"coins_jax.configs": "configs"},
    package_data={
        name: ["py.typed", "sample/*", "starter/**/*", "core/reporting/page.html"]
        for name in ("coins_jax", "erec_jax")
    },
)
