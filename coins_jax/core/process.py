"""What a command does to its process, and how a library call leaves its host's alone."""

import contextlib
import logging
import os
import platform
from collections.abc import Iterator
from pathlib import Path

from coins_jax.core import heap


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "coins-jax")


def tune() -> None:
    """Speeds runs up by settings of the whole process. Call it before JAX starts its threads."""
    import jax

    if platform.libc_ver()[0] == "glibc":
        heap.keep_freed_memory()
    if not jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder()))
        # A command runs dozens of small programs too, and these add up to seconds.
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def take_over() -> None:
    """For commands: `tune`, and silence from libraries whose faults are told in one line."""
    import absl.logging

    tune()
    # The hub's client would log each retry before the one line that says it cannot be reached.
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    # The judge leaves out heads that its models' checkpoints have, and each would be reported.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    # Orbax's threads would each log a traceback before the one line that says the disk is full.
    for logger in (absl.logging.get_absl_logger(), logging.getLogger("asyncio")):
        logger.disabled = True


@contextlib.contextmanager
def as_guest() -> Iterator[None]:
    """For library calls. Orbax logs through absl, which configures a root logger that is not."""
    stand_in = None if logging.root.handlers else logging.lastResort
    if stand_in:
        logging.root.addHandler(stand_in)
    try:
        yield
    finally:
        if stand_in:
            logging.root.removeHandler(stand_in)
