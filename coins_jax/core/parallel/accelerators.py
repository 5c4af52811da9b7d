"""The accelerators that a run can be planned for, by their makers' data sheets."""

import re
from typing import NamedTuple

from coins_jax.core.errors import UserError


class Chip(NamedTuple):
    backend: str
    # The bytes that JAX takes of it.
    memory: float
    # Dense, in bfloat16.
    flops: float
    # Bytes a second: to its own memory, and in one direction to the chips beside it.
    bandwidth: float
    link: float


def _gpu(gigabytes: float, *speeds: float) -> Chip:
    return Chip("gpu", 0.75 * gigabytes * 1e9, *speeds)


CHIPS = {
    "h100": _gpu(85, 989e12, 3.35e12, 450e9),
    "h200": _gpu(150, 989e12, 4.8e12, 450e9),
    "a100": _gpu(85, 312e12, 2.04e12, 300e9),
    "a100-40gb": _gpu(42, 312e12, 1.56e12, 300e9),
    "l4": _gpu(23, 121e12, 0.3e12, 32e9),
    "v4": Chip("tpu", 32e9, 275e12, 1.2e12, 90e9),
    "v5e": Chip("tpu", 16e9, 197e12, 0.82e12, 90e9),
    "v5p": Chip("tpu", 95e9, 459e12, 2.77e12, 180e9),
    "v6e": Chip("tpu", 32e9, 918e12, 1.64e12, 180e9),
}
# The names of these slices count cores, of which a chip has two.
_COUNT_CORES = "v4", "v5p"


def parse(name: str) -> tuple[Chip, int]:
    """The chip of a GPU's name or a TPU's type, and how many the name counts, or 0."""
    plain = name.lower().replace("v5litepod", "v5e")
    if plain in CHIPS:
        return CHIPS[plain], 0
    if (found := re.fullmatch(r"(v\w+)-([1-9]\d{0,5})", plain)) and found[1] in CHIPS:
        chips, odd = divmod(int(found[2]), 2 if found[1] in _COUNT_CORES else 1)
        if not odd:
            return CHIPS[found[1]], chips
    known = (f"{key}-16" if chip.backend == "tpu" else key for key, chip in CHIPS.items())
    raise UserError(f"--accelerator={name} is unknown; use one like {', '.join(known)}")


def of_kind(device_kind: str) -> Chip | None:
    """By what JAX calls a device, such as `NVIDIA H100 80GB HBM3` or `TPU v5 lite`."""
    kind = device_kind.lower().replace(" lite", "e")
    words = re.split(r"[ -]", "v5p" if kind == "tpu v5" else kind)
    return next((chip for key, chip in CHIPS.items() if key in words), None)
