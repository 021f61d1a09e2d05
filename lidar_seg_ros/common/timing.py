"""Wall-clock durations of consecutive pipeline stages."""

from time import perf_counter


class StageTimer:
    def __init__(self) -> None:
        self.durations_ms: dict[str, float] = {}
        self._stage_start = perf_counter()

    def end_stage(self, name: str) -> None:
        """Add the time since the previous call, or since construction, to stage `name`."""
        now = perf_counter()
        self.durations_ms[name] = self.durations_ms.get(name, 0.0) + 1000 * (now - self._stage_start)
        self._stage_start = now
