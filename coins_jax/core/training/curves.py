"""What a training stage shows as it goes: a bar, TensorBoard curves, and an end if it diverges."""

import math
import time
from collections.abc import Mapping
from typing import Any, Self

from etils.epath import Path
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.summary import scalar

from coins_jax.core.errors import UserError
from coins_jax.core.io import files
from coins_jax.core.parallel import hosts
from coins_jax.core.progress import listener, progress
from coins_jax.core.workflow.stages import LOGS

FLUSH_SECONDS = 30


def diverged(folder: Path, what: str, step: int) -> UserError:
    return UserError(
        f"{folder.name}: {what} at step {step}; the checkpoints before it are intact, "
        "but lower the learning rate and train in a new workdir"
    )


class Curves:
    def __init__(self, folder: Path, done: int, steps: int, flops_limit: float):
        self.flops_limit = flops_limit
        # When the last step ended, unless other work has come since.
        self.read_at: float | None = None
        self.folder, self.logs = folder, folder / LOGS
        self.bar = progress(folder.name, steps, "step", done=done)
        self.unread: list[tuple[int, Mapping[str, Any], int, float]] = []
        # TensorBoard drops what an interrupted run logged from this step on.
        self.events = [Event(step=done + 1, session_log=SessionLog(status=SessionLog.START))]
        # Not SummaryWriter: a full disk would kill its thread and leave the run waiting for it.
        self.writer: EventsWriter | None = None
        self.flushed_at = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.bar.close()
        if self.writer:
            with files.naming(self.logs):
                self.writer.close()

    def _note(self, tag: str, step: int, value: float) -> None:
        self.events.append(Event(wall_time=time.time(), step=step, summary=scalar(tag, value)))

    def add(self, split: str, measure: str, step: int, values: Mapping[str, Any]) -> float:
        """Logs each model's value, and returns their sum."""
        tagged = {f"{split}/{name}_{measure}": float(value) for name, value in values.items()}
        for tag, value in tagged.items():
            self._note(tag, step, value)
        if (call := listener.get()) and hosts.is_leader():
            call({f"{self.folder.name}/{tag}": value for tag, value in tagged.items()}, step)
        if not math.isfinite(total := sum(map(float, values.values()))):
            raise diverged(self.folder, f"the {split} {measure} is {total}", step)
        return total

    def add_step(self, step: int, losses: Mapping[str, Any], tokens: int, flops: float) -> None:
        """Losses are read a step late, so that the device has work while the host waits."""
        self._read()
        self.unread.append((step, losses, tokens, flops))
        if time.monotonic() - self.flushed_at > FLUSH_SECONDS:
            self._write()

    def flush(self) -> None:
        self._read()
        self._write()
        self.read_at = None

    def _read(self) -> None:
        while self.unread:
            step, losses, tokens, flops = self.unread.pop()
            shown = f"loss {self.add('train', 'loss', step, losses):.3f}"
            since, self.read_at = self.read_at, time.perf_counter()
            if since:
                seconds = self.read_at - since
                rate, share = tokens / seconds, flops / seconds / self.flops_limit
                self._note("speed/tokens_per_second", step, rate)
                self._note("speed/flop_utilisation", step, share)
                shown += f", {rate:,.0f} tokens/s, utilisation {share:.0%}"
            self.bar.set_postfix_str(shown, refresh=False)
            self.bar.update()

    def _write(self) -> None:
        events, self.events, self.flushed_at = self.events, [], time.monotonic()
        if not hosts.is_leader():
            return
        with files.naming(self.logs):
            if not self.writer:
                self.logs.mkdir(parents=True, exist_ok=True)
                self.writer = EventsWriter(str(self.logs / "events"))
            for event in events:
                self.writer.write_event(event)
            self.writer.flush()
