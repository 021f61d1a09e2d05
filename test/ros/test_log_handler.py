import logging
import re

import pytest


@pytest.fixture
def forward_logs(rclpy):
    from rclpy.logging import get_logger

    from lidar_seg_ros.ros.log_handler import forward_package_logs

    return forward_package_logs(get_logger("test_logger"))


def parse_ros_log(text):
    """Return the (severity, message) of each line that the ROS logger wrote."""
    return re.findall(r"\[(\w+)\] \[[\d.]+\] \[test_logger\]: (.*)", text)


def test_handler_preserves_severity(forward_logs, capfd):
    logger = logging.getLogger("lidar_seg_ros.io")
    with forward_logs:
        for level in (logging.DEBUG, logging.INFO, logging.WARNING, logging.ERROR):
            logger.log(level, "level %d", level)
    logger.error("after the context")
    expected = [("INFO", "level 20"), ("WARN", "level 30"), ("ERROR", "level 40")]
    assert parse_ros_log("".join(capfd.readouterr())) == expected


def test_handler_throttles_warnings_that_differ_only_in_digits(forward_logs, capfd):
    with forward_logs:
        for message in ("skipped scan 1", "skipped scan 22", "no returns", "skipped scan 3"):
            logging.getLogger("lidar_seg_ros.io").warning(message)
    assert parse_ros_log("".join(capfd.readouterr())) == [("WARN", "skipped scan 1"), ("WARN", "no returns")]
