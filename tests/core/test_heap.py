import platform
import subprocess
import sys

import pytest

# Walls keep four holes apart, and the last block fits none of them.
PROGRAM = """
import time
from coins_jax.core import heap

heap.keep_freed_memory()
walls = [b"x" * size for size in (heap.SLACK, 2**24) * 4][1::2]
time.sleep(0.2)
block = b"x" * (heap.SLACK * 3 // 2)
time.sleep(1)
print(heap.resident_bytes() / heap.SLACK)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other C libraries are left alone")
@pytest.mark.parametrize("trims", [True, False])
def test_holes_that_nothing_fits_do_not_add_up(trims):
    program = (
        PROGRAM if trims else PROGRAM.replace("heap.keep", "heap._trim_on_growth = id\nheap.keep")
    )
    blocks = float(subprocess.check_output([sys.executable, "-c", program]))
    assert (blocks < 3) == trims
