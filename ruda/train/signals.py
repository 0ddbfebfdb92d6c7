"""Ctrl-C and SIGTERM, put off until the state is whole."""

from __future__ import annotations

import signal
import threading
import time
from typing import Any, Self

_ECHO_SECONDS = 1.0  # a launcher may pass on a Ctrl-C that the terminal has also delivered


class Signals:
    """Notes the first signal in `received`. A later Ctrl-C interrupts at once."""

    def __init__(self) -> None:
        self.received, self._time = 0, 0.0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._previous[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _note(self, number: int, _: object) -> None:
        if not self.received:
            self.received, self._time = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._time > _ECHO_SECONDS:
            raise KeyboardInterrupt


def ending(number: int) -> BaseException:
    """The exception that ends a program as the signal would have."""
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
