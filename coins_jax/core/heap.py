"""glibc's heap, set to keep the memory that is reused and to hand back the rest."""

import ctypes
import functools
import mmap
import threading
import time
from pathlib import Path

# The bytes by which the process may grow before its unused pages go back.
SLACK = 2**28


@functools.cache
def keep_freed_memory() -> None:
    """Has glibc reuse large blocks. Mapped anew, each step's temporaries fault in page by page."""
    libc, (trim_threshold, mmap_max, arena_max) = ctypes.CDLL(None), (-1, -4, -8)
    for option, value in ((trim_threshold, -1), (mmap_max, 0), (arena_max, 1)):
        libc.mallopt(option, value)
    threading.Thread(target=_trim_on_growth, args=(libc,), daemon=True).start()


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def _trim_on_growth(libc: ctypes.CDLL) -> None:
    # An aligned block needs more room than the hole that its like has left. So at any step XLA's
    # gigabytes of temporaries may move elsewhere, and their old pages would stay.
    lowest = 0
    while True:
        time.sleep(0.05)
        if (resident := resident_bytes()) > lowest + SLACK:
            libc.malloc_trim(0)
            lowest = resident
        lowest = min(lowest, resident)
