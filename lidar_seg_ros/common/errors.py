"""Exceptions for invalid user input."""

from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """A file, cloud or parameter is invalid. The message names it and states the cause."""


@contextmanager
def prefix_errors(source: object) -> Iterator[None]:
    """Prefix the message of an InputError that the block raises with `source`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{source}: {error}") from error
