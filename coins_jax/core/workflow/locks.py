"""One run to a workdir, also after its holder was killed."""

import contextlib
import logging
import os
import threading
import time
import uuid
from collections.abc import Iterator

import filelock
from etils.epath import Path

from coins_jax.core.errors import UserError
from coins_jax.core.io.files import is_remote

logger = logging.getLogger(__name__)

LOCK = ".lock"
# A lease is renewed six times within this, and may be taken over once it was not.
LEASE_SECONDS = 60.0


class InUse(UserError):
    pass


def exclusive(workdir: Path) -> contextlib.AbstractContextManager:
    in_use = InUse(f"{workdir} is in use by a run; wait, or use another --workdir")
    if is_remote(workdir):
        return _lease(workdir, in_use)
    try:
        return filelock.FileLock(workdir / LOCK).acquire(blocking=False)
    except filelock.Timeout as error:
        raise in_use from error


@contextlib.contextmanager
def _lease(workdir: Path, in_use: UserError) -> Iterator[None]:
    """A bucket has no locks, but it can write an object on condition that it has not changed."""
    import tensorstore

    store, pause = tensorstore.KvStore.open(f"{workdir}/").result(), LEASE_SECONDS / 6
    found = store.read(LOCK).result()
    generation = found.stamp.generation

    def swap(value: str | None) -> bool:
        nonlocal generation
        generation = store.write(LOCK, value, if_equal=generation).result().generation
        return bool(generation)

    if found.state == "value":
        logger.info("%s is locked; waiting %d s to see if that run lives.", workdir, LEASE_SECONDS)
        for _ in range(6):
            time.sleep(pause)
            if store.read(LOCK).result().stamp.generation != generation:
                raise in_use
    if not swap(uuid.uuid4().hex):
        raise in_use
    released = threading.Event()

    def renew() -> None:
        try:
            while not released.wait(pause) and swap(uuid.uuid4().hex):
                pass
        finally:
            if not released.is_set():
                # At once: whatever this run wrote next could land in another's checkpoint.
                logger.error("error: lost the lock on %s; run the same command again", workdir)
                os._exit(1)

    thread = threading.Thread(target=renew, daemon=True)
    thread.start()
    try:
        yield
    finally:
        released.set()
        thread.join()
        if generation:
            swap(None)
