"""Holding signals back, so that training stops only between steps, and after a save."""

import signal
import threading
from typing import Any, Self

# Ctrl-C, a polite kill, and the warning that submitit asks Slurm to send before a time-out.
_SIGNALS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR2") if hasattr(signal, name)
]


class HeldSignals:
    def __init__(self) -> None:
        self.received: list[int] = []
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        self._hold()
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self._let_through()
        if error_type is None:
            self._raise_received()

    def deliver(self) -> None:
        """Act on those received as usual. If the process lives on, later ones are held again."""
        if self.received:
            self._let_through()
            self._raise_received()
            self._hold()

    def _raise_received(self) -> None:
        received, self.received = self.received, []
        for number in dict.fromkeys(received):
            signal.raise_signal(number)

    def _hold(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                self._handlers[number] = signal.signal(number, self._note)

    def _note(self, number: int, _: object) -> None:
        self.received.append(number)

    def _let_through(self) -> None:
        while self._handlers:
            signal.signal(*self._handlers.popitem())
