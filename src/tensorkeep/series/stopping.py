"""Turns signals into a flag, which the training loop reads where it is safe to stop."""

import os
import signal
from collections.abc import Iterable
from typing import Any


class StopFlag:
    def __init__(self, signals: Iterable[int] | int) -> None:
        numbers = dict.fromkeys(map(signal.Signals, [signals] if isinstance(signals, int) else signals))
        self.is_set = False
        self._process = os.getpid()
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

    def _set(self, number: int, frame: object) -> None:
        self.is_set = True
        if os.getpid() != self._process:  # a forked worker, which must end as it would have without us
            self.close()
            signal.raise_signal(number)
