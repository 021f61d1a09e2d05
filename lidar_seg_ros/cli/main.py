"""The argument parser, and the entry point that reports warnings and errors."""

import argparse
import logging
import re
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module

from tqdm import tqdm

from lidar_seg_ros.cli.arguments import labeling, mapping, scoring, training
from lidar_seg_ros.cli.arguments.common import CommandParser
from lidar_seg_ros.cli.text import format_line
from lidar_seg_ros.common.errors import InputError
from lidar_seg_ros.common.signals import install_stop_handler, raise_interrupt, restore_keyboard_interrupt

_MAX_SIMILAR_COUNT = 3


def build_parser() -> argparse.ArgumentParser:
    parser = CommandParser(prog="lidar-seg", description="A class for every LiDAR point.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for module in (labeling, mapping, scoring, training):
        module.add_commands(lambda name, summary: commands.add_parser(name, help=summary, description=summary))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    return run_with_exit_code(
        lambda: import_module(f"lidar_seg_ros.cli.{arguments.command}").run(arguments), "lidar-seg"
    )


def run_with_exit_code(function: Callable[[], None], program: str) -> int:
    """Call `function`, print warnings and expected errors prefixed with `program`, and return the exit code."""
    # SIGTERM unwinds the stack as SIGINT does, so that temporary outputs are removed.
    install_stop_handler(raise_interrupt)
    try:
        with restore_keyboard_interrupt(), _print_warnings(program):
            function()
    except MemoryError:
        print(f"{program}: error: out of memory", file=sys.stderr)
        return 1
    except (InputError, OSError) as error:
        print(f"{program}: error: {format_line(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(f"{program}: interrupted", file=sys.stderr)
        return 130
    return 0


class _WarningHandler(logging.Handler):
    """Writes to the current sys.stderr without corrupting an active progress bar.

    Of the warnings that differ only in their numbers, it prints the first _MAX_SIMILAR_COUNT, and counts the others.
    """

    def __init__(self, program: str) -> None:
        super().__init__(logging.WARNING)
        self._program = program
        self._counts: Counter[str] = Counter()
        self._last_messages: dict[str, str] = {}

    def emit(self, record: logging.LogRecord) -> None:
        message = self.format(record)
        template = re.sub(r"\d+", "", message)
        self._counts[template] += 1
        if self._counts[template] <= _MAX_SIMILAR_COUNT:
            self._print_warning(message)
        else:
            self._last_messages[template] = message

    def print_omitted_counts(self) -> None:
        for template, message in self._last_messages.items():
            self._print_warning(f"{self._counts[template] - _MAX_SIMILAR_COUNT} more like this, the last: {message}")

    def _print_warning(self, message: str) -> None:
        tqdm.write(f"{self._program}: warning: {format_line(message)}", sys.stderr)


@contextmanager
def _print_warnings(program: str) -> Iterator[None]:
    """Print the package's logged warnings, and Python warnings, as `<program>: warning: <message>` in the block."""
    package_logger = logging.getLogger("lidar_seg_ros")
    handler = _WarningHandler(program)
    package_logger.addHandler(handler)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: package_logger.warning("%s", message)
            yield
    finally:
        package_logger.removeHandler(handler)
        handler.print_omitted_counts()


if __name__ == "__main__":
    sys.exit(main())
