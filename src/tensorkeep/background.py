"""Runs saves on a thread, one at a time. Exit waits for the one in flight, and no failure goes untold."""

import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager

from tensorkeep.errors import printable


class _Flight(Future[None]):
    def __init__(self, name: str, key: Hashable, *, must_settle: bool) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()
        self.name = name
        self.key = key
        self.untold: BaseException | None = None
        self._must_settle = must_settle

    def fly(self, work: list[Callable[[], None]]) -> None:
        """The work comes in a list, so that nothing holds its snapshot once it is done."""
        try:
            work.pop()()
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)
            self.untold = error
            self.set_exception(error)
        else:
            self.set_result(None)
        if not threading.main_thread().is_alive():
            self.print_failure()

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        if not self._must_settle:
            self.untold = None
        return error

    def print_failure(self) -> None:
        """For when nobody is left to raise it to."""
        error, self.untold = self.untold, None
        if error:
            print(f"tensorkeep: the save to {printable(self.name)} failed.", file=sys.stderr)
            traceback.print_exception(error)


class Lane:
    def __init__(self, *, must_settle: bool) -> None:
        """With `must_settle`, a failure is raised by `settle` even if it has been read from its future."""
        self._must_settle = must_settle
        self._lock = threading.RLock()
        self._last: list[tuple[_Flight, threading.Thread]] = []  # at most one
        weakref.finalize(self, _print_failures, self._last)

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Settle, and keep other threads from starting a save until the block ends."""
        with self._lock:
            self.settle()
            yield

    def join(self) -> None:
        """Wait for the save in flight, and leave its failure for `settle`."""
        for flight, thread in self._last[:]:
            if thread.is_alive():  # which it is not in a forked child
                Future.exception(flight)

    def settle(self, only: Hashable = None) -> None:
        """Wait for the save in flight, or `only` for one with that key, and raise its failure."""
        for flight, _ in self._last[:]:
            if only not in (None, flight.key):
                return
            self.join()
            error, flight.untold = flight.untold, None
            if error:
                note = f"This came from the earlier, asynchronous save to {printable(flight.name)}."
                error.__dict__.setdefault("__notes__", []).append(note)
                raise error

    def start(self, work: Callable[[], None], name: str, key: Hashable = None) -> "Future[None]":
        """Within a `turn`."""
        flight = _Flight(name, key, must_settle=self._must_settle)
        thread = threading.Thread(target=flight.fly, args=([work],), name="tensorkeep-save", daemon=False)
        del work
        self._last[:] = [(flight, thread)]
        # In an exit handler, Python has already waited for its threads.
        thread.start() if threading.main_thread().is_alive() else thread.run()
        return flight


def _print_failures(last: list[tuple[_Flight, threading.Thread]]) -> None:
    for flight, _ in last:
        flight.add_done_callback(lambda _, flight=flight: flight.print_failure())  # type: ignore[misc]


LONE = Lane(must_settle=False)  # for the saves that belong to no series
