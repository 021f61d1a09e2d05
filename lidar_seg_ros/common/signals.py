"""SIGINT, SIGTERM and SIGHUP handling that is safe during imports and JIT compilation."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from traceback import walk_stack
from types import FrameType

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_UNINTERRUPTIBLE_MODULES = ("llvmlite", "importlib")  # these swallow an exception or change its type
_RETRY_INTERVAL_S = 0.01

_stop_requested = False  # not an Event: a nested signal handler would deadlock on its lock


def install_stop_handler(handler: Callable[[int, FrameType | None], None]) -> None:
    """Install `handler` for STOP_SIGNALS. SIGHUP remains ignored if it is, as under nohup."""
    global _stop_requested
    _stop_requested = False
    for signal_number in STOP_SIGNALS:
        if signal_number != signal.SIGHUP or signal.getsignal(signal_number) != signal.SIG_IGN:
            signal.signal(signal_number, handler)


def is_stop_requested() -> bool:
    return _stop_requested


def raise_interrupt(signal_number: int, frame: FrameType | None) -> None:
    """Signal handler: raise KeyboardInterrupt, deferred while an uninterruptible module is on the stack."""
    global _stop_requested
    if signal_number == signal.SIGHUP and _stop_requested:
        return  # when a terminal closes, both the shell and the kernel send SIGHUP; the second must not abort cleanup
    _stop_requested = True
    if any(
        caller.f_globals.get("__name__", "").startswith(_UNINTERRUPTIBLE_MODULES) for caller, _ in walk_stack(frame)
    ):
        signal.signal(signal.SIGALRM, raise_interrupt)
        signal.setitimer(signal.ITIMER_REAL, _RETRY_INTERVAL_S)
        return
    raise KeyboardInterrupt


@contextmanager
def restore_keyboard_interrupt() -> Iterator[None]:
    """Raise KeyboardInterrupt for an exception after a stop signal, since torch can convert one to another type."""
    try:
        yield
    except Exception as error:
        if is_stop_requested() and not isinstance(error, OSError):
            raise KeyboardInterrupt from error
        raise
