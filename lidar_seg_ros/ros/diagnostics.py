"""The node's counters and latencies, reported as a DiagnosticStatus."""

import threading
import time
from collections import Counter
from collections.abc import Sequence

import numpy as np
from diagnostic_msgs.msg import DiagnosticStatus, KeyValue

_COUNTER_KEYS = ("received", "answered", "dropped", "refused", "deadline_misses")  # documented diagnostic keys


class NodeDiagnostics:
    """Counters are cumulative; rates and latencies cover the interval since the previous status.

    The `record_` methods are thread-safe.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._totals: Counter[str] = Counter()
        self._previous_totals: Counter[str] = Counter()
        self._previous_status_time = time.monotonic()
        self._scan_durations_ms: list[dict[str, float]] = []
        self._rejection_reason = ""
        self._warnings_by_frame: dict[str, Sequence[str]] = {}  # of the last interval that had a scan

    def record_received(self) -> None:
        with self._lock:
            self._totals["received"] += 1

    def record_dropped(self) -> None:
        with self._lock:
            self._totals["dropped"] += 1

    def record_rejected(self, reason: str) -> None:
        with self._lock:
            self._totals["refused"] += 1
            self._rejection_reason = reason

    def record_processed(
        self, frame: str, stage_durations_ms: dict[str, float], warnings: Sequence[str], deadline_ms: float
    ) -> None:
        latency_ms = sum(stage_durations_ms.values())
        with self._lock:
            if not self._scan_durations_ms:
                self._warnings_by_frame = {}
            if warnings:
                self._warnings_by_frame[frame] = warnings
            self._totals.update(answered=1, deadline_misses=latency_ms > deadline_ms)
            self._scan_durations_ms.append(stage_durations_ms | {"latency": latency_ms})

    def build_status(self, name: str, timeout_reason: str | None, extra_values: dict[str, str]) -> DiagnosticStatus:
        """Report the current interval and start the next. `timeout_reason` is None while clouds arrive."""
        with self._lock:
            totals = self._totals.copy()
            scan_durations_ms = self._scan_durations_ms
            self._scan_durations_ms = []
            warnings = [f"[{frame}] {text}" for frame, texts in self._warnings_by_frame.items() for text in texts]
        now = time.monotonic()
        interval_s = now - self._previous_status_time
        interval_counts = totals - self._previous_totals
        self._previous_status_time = now
        self._previous_totals = totals

        values = {
            "input_hz": f"{interval_counts['received'] / interval_s:.1f}",
            "output_hz": f"{interval_counts['answered'] / interval_s:.1f}",
            **{key: str(totals[key]) for key in _COUNTER_KEYS},
            **_format_durations(scan_durations_ms),
            **extra_values,
        }
        level, message = self._get_level_and_message(totals, interval_counts, timeout_reason, warnings)
        return DiagnosticStatus(
            level=level,
            name=name,
            message=message,
            hardware_id=extra_values.get("sensor", ""),
            values=[KeyValue(key=key, value=value) for key, value in values.items()],
        )

    def _get_level_and_message(
        self, totals: Counter[str], interval_counts: Counter[str], timeout_reason: str | None, warnings: list[str]
    ) -> tuple[bytes, str]:
        if timeout_reason:
            return DiagnosticStatus.ERROR, timeout_reason
        causes = [f"rejected a cloud: {self._rejection_reason}"] if interval_counts["refused"] else []
        if causes and not interval_counts["answered"]:
            return DiagnosticStatus.ERROR, causes[0]
        causes += warnings
        dropped_count = interval_counts["dropped"]
        late_count = interval_counts["deadline_misses"]
        if dropped_count or late_count:
            causes.append(f"behind the sensor: {dropped_count} dropped and {late_count} late")
        if causes:
            return DiagnosticStatus.WARN, "; ".join(causes)
        return DiagnosticStatus.OK, "labeling" if totals["answered"] else "waiting for the first cloud"


def _format_durations(scan_durations_ms: list[dict[str, float]]) -> dict[str, str]:
    """Return the median duration of each stage and the maximum latency, by diagnostic key."""
    if not scan_durations_ms:
        return {}
    medians = {
        f"{stage}_ms": f"{np.median([durations[stage] for durations in scan_durations_ms]):.1f}"
        for stage in scan_durations_ms[0]
    }
    return medians | {"worst_latency_ms": f"{max(durations['latency'] for durations in scan_durations_ms):.1f}"}
