"""The processes of one run: how they meet, share out work, and agree to stop.

Every host runs the same code and calls `each`, `on_leader` and `anywhere` in the same order. These
talk through the coordinator, not the devices, so they neither time out nor hold up a train step.
"""

import contextlib
import dataclasses
import json
import logging
import os
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from coins_jax.core.errors import Stopped, UserError

_LOOPBACK = ("localhost", "127.0.0.1", "[::1]")
_STOP = "coins-jax/stop"
_A_WEEK_IN_MS = 7 * 24 * 3600 * 1000


@dataclasses.dataclass
class _Hosts:
    index: int = 0
    count: int = 1
    # The coordinator's key-value store and barriers.
    client: Any = None
    rounds: int = 0
    told_to_stop: bool = False


_this = _Hosts()


def count() -> int:
    return _this.count


def is_leader() -> bool:
    return _this.index == 0


def is_mine(number: int) -> bool:
    """Whether the job with this number falls to this host."""
    return number % _this.count == _this.index


def connect(coordinator: str | None, processes: int | None, process_id: int | None) -> None:
    """Joins the other hosts, before JAX is used. What is not given is asked of the cluster."""
    import jax
    from jax._src.distributed import global_state  # JAX has no public handle on its client.

    explicit = None not in (coordinator, processes, process_id)
    host, _, port = (coordinator or "").rpartition(":")
    if coordinator and not (host and port.isdecimal()):
        raise UserError(f"--coordinator={coordinator} is not allowed; give HOST:PORT")
    # JAX's own handler would keep SIGTERM from every stage but training.
    jax.config.update("jax_enable_preemption_service", False)
    signal.signal(signal.SIGTERM, _request_stop)
    try:
        jax.distributed.initialize(
            coordinator,
            processes,
            process_id,
            cluster_detection_method="deactivate" if explicit else None,
            # JAX listens on all interfaces unless told otherwise.
            coordinator_bind_address=coordinator if host in _LOOPBACK else None,
            shutdown_timeout_seconds=60,
        )
    except ValueError as error:
        raise UserError(
            f"cannot join the other hosts ({error}); outside a TPU pod or Slurm job, give "
            "--coordinator=HOST:PORT, --num_processes=N and a --process_id from 0 to N-1"
        ) from error
    _this.client, _this.index = global_state.client, global_state.process_id
    _take_gpus()
    # A TPU pod numbers its hosts in its own way.
    _this.index, _this.count = jax.process_index(), jax.process_count()
    if jax.default_backend() == "cpu":
        # Read back from the cache, a CPU program's collectives across hosts can deadlock.
        jax.config.update("jax_enable_compilation_cache", False)
    for package in () if is_leader() else ("coins_jax", "erec_jax"):
        logging.getLogger(package).setLevel(logging.ERROR)


def _take_gpus() -> None:
    """JAX would take the GPU of a Slurm task's local number, or else all, whatever it can see."""
    import jax

    from coins_jax.core.parallel import gpus

    views = each(gpus.view)
    shares = [gpus.share(views, index) for index in range(len(views))]
    if os.environ.get("JAX_LOCAL_DEVICE_IDS") or jax.config.values["jax_platforms"] == "cpu":
        return
    if [] in shares:
        raise UserError(
            f"process {shares.index([])} is left without a GPU; start one process for each GPU or "
            "for each node, or set JAX_PLATFORMS=cpu"
        )
    if mine := shares[_this.index]:
        jax.config.update("jax_cuda_visible_devices", ",".join(map(str, mine)))


def _request_stop(*_: object) -> None:
    _this.told_to_stop = True
    if _this.client:
        _this.client.key_value_set(f"{_STOP}/now", "", allow_overwrite=True)


@contextlib.contextmanager
def catching_sigterm() -> Iterator[None]:
    """Within this, SIGTERM to any host only makes `must_stop` true on all."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, _request_stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
        _this.told_to_stop = False


def must_stop() -> bool:
    return _this.told_to_stop or bool(_this.client and _this.client.key_value_dir_get(_STOP))


def stop_if_told() -> None:
    """For long work inside `each` or `on_leader`, wherever its progress is safe."""
    if must_stop():
        raise Stopped


def each[Result](work: Callable[[], Result]) -> list[Result]:
    """Every host's result, by way of JSON. A fault on one host is raised on all.

    `work` must not wait for another host.
    """
    if not _this.client:
        return [work()]
    outcome: dict[str, Any]
    try:
        outcome = {"result": work()}
    except (UserError, OSError) as error:
        outcome = {"error": str(error)}
        _request_stop()
    except Stopped:
        outcome = {}
    outcomes = _exchange(outcome)
    for outcome in outcomes:
        if "error" in outcome:
            raise UserError(outcome["error"])
    if not all(outcomes):
        raise Stopped
    return [outcome["result"] for outcome in outcomes]


def on_leader[Result](work: Callable[[], Result]) -> Result:
    """The first host does `work` while the others wait for its result."""
    results: list[Any] = each(work if is_leader() else lambda: None)
    return results[0]


def anywhere(facts: Callable[[], tuple[bool, ...]]) -> list[bool]:
    """For each fact, whether it holds on some host."""
    return [any(found) for found in zip(*each(facts), strict=True)]


def _exchange(value: Any) -> list[Any]:
    # Two folders take turns: no host can be more than one round ahead of another.
    _this.rounds += 1
    client, folder = _this.client, f"coins-jax/round{_this.rounds % 2}"
    client.key_value_set(f"{folder}/{_this.index:06}", json.dumps(value), allow_overwrite=True)
    # In a thread, so that this one can take a signal meanwhile.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(client.wait_at_barrier, folder, _A_WEEK_IN_MS).result()
    return [json.loads(text) for _, text in sorted(client.key_value_dir_get(folder))]
