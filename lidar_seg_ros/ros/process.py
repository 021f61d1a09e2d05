"""Initialization, signal handling and shutdown of a ROS process."""

import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from types import FrameType

import rclpy
from rclpy.executors import SingleThreadedExecutor
from rclpy.logging import get_logger, get_logging_directory
from rclpy.node import Node
from rclpy.signals import SignalHandlerOptions

from lidar_seg_ros.common.errors import InputError
from lidar_seg_ros.common.signals import (
    STOP_SIGNALS,
    install_stop_handler,
    is_stop_requested,
    raise_interrupt,
    restore_keyboard_interrupt,
)
from lidar_seg_ros.ros.dds import use_large_cloud_profile

_SPIN_TIMEOUT_S = 0.1


def initialize_rclpy(arguments: list[str]) -> None:
    """Initialize the default context. Log only to the console if the log directory is read-only, as in a container."""
    log_directory = get_logging_directory()
    with suppress(OSError):
        log_directory.mkdir(parents=True, exist_ok=True)
    log_arguments = [] if os.access(log_directory, os.W_OK) else ["--ros-args", "--disable-external-lib-logs"]
    # rclpy's signal handlers would shut down the context while the worker thread is still publishing.
    rclpy.init(args=[*arguments, *log_arguments], signal_handler_options=SignalHandlerOptions.NO)


def run_program(name: str, program: Callable[[], None], publishes_clouds: bool = True) -> int:
    """Call `program` in an initialized rclpy context. Return exit status 1 after an input or OS error, else 0."""
    if publishes_clouds:  # only a publisher needs a large shared-memory segment
        use_large_cloud_profile()
    try:
        initialize_rclpy(sys.argv)
    except RuntimeError as error:  # an invalid argument or parameter file
        print(f"{name}: {error}", file=sys.stderr)
        return 1
    install_stop_handler(_raise_interrupt_once)
    try:
        with restore_keyboard_interrupt():
            program()
    except (InputError, OSError) as error:
        get_logger(name).fatal(str(error))
        return 1
    except KeyboardInterrupt:
        pass
    finally:
        rclpy.try_shutdown()
    return 0


def spin_node(node: Node, is_done: Callable[[], bool] = lambda: False) -> None:
    """Execute callbacks until a stop signal or `is_done()`. `rclpy.spin` would block a node without timers forever."""
    executor = SingleThreadedExecutor()
    executor.add_node(node)
    # Poll the flag, because Python discards a KeyboardInterrupt that is raised in a destructor.
    while not (is_stop_requested() or is_done()):
        executor.spin_once(_SPIN_TIMEOUT_S)


def _raise_interrupt_once(signal_number: int, frame: FrameType | None) -> None:
    # Under `ros2 launch`, Ctrl-C delivers SIGINT twice, and the second must not interrupt the shutdown.
    for stop_signal in STOP_SIGNALS:
        signal.signal(stop_signal, signal.SIG_IGN)
    raise_interrupt(signal_number, frame)
