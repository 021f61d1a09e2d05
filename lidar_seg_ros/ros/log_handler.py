"""Forwards the package's `logging` records to a ROS logger."""

import logging
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rclpy.impl.rcutils_logger import RcutilsLogger

_THROTTLE_INTERVAL_S = 5.0


class _RosLogHandler(logging.Handler):
    """Warnings that differ only in their digits are forwarded at most once per `_THROTTLE_INTERVAL_S`."""

    def __init__(self, ros_logger: RcutilsLogger) -> None:
        super().__init__()
        self._ros_logger = ros_logger
        self._warning_times: dict[str, float] = {}

    def emit(self, record: logging.LogRecord) -> None:
        message = self.format(record)
        # rclpy requires a constant severity at each call site.
        if record.levelno >= logging.ERROR:
            self._ros_logger.error(message)
        elif record.levelno < logging.WARNING:
            self._ros_logger.info(message)
        elif not self._is_throttled(message):
            self._ros_logger.warning(message)

    def _is_throttled(self, message: str) -> bool:
        # rclpy's throttling is per call site, so one frequent warning would suppress all others.
        key = re.sub(r"\d+", "", message)
        now = time.monotonic()
        recent_times = {
            recent_key: log_time
            for recent_key, log_time in self._warning_times.items()
            if now - log_time < _THROTTLE_INTERVAL_S
        }
        self._warning_times = {key: now} | recent_times
        return key in recent_times


@contextmanager
def forward_package_logs(ros_logger: RcutilsLogger) -> Iterator[None]:
    """Forward the records of all `lidar_seg_ros` loggers at level INFO or higher to `ros_logger`."""
    package_logger = logging.getLogger("lidar_seg_ros")
    previous_level = package_logger.level
    handler = _RosLogHandler(ros_logger)
    package_logger.setLevel(logging.INFO)
    package_logger.addHandler(handler)
    try:
        yield
    finally:
        package_logger.removeHandler(handler)
        package_logger.setLevel(previous_level)
