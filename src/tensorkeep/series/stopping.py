"""Turns signals into a flag, which the training loop reads where it is safe to stop."""

import signal
from collections.abc import Iterable
from typing import Any


class StopFlag:
    def __init__(self, signals: Iterable[int] | int) -> None:
        numbers = dict.fromkeys(map(signal.Signals, [signals] if isinstance(signals, int) else signals))
        self.is_set = False
        self._before: dict[signal.Signals, Any] = {}
        try:
            for number in numbers:
                self._before[number] = signal.signal(number, self._set)
        except OSError:
            self.close()
            raise ValueError(f"{number.name} cannot be caught") from None

    def close(self) -> None:
        for number, handler in list(self._before.items()):
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
            del self._before[number]

    def _set(self, *details: object) -> None:
        self.is_set = True
