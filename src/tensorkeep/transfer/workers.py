"""Threads and buffers for one transfer. None of them outlives it, whatever goes wrong."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable
from queue import SimpleQueue
from typing import Generic, TypeVar

from tensorkeep import memory
from tensorkeep.memory import Bytes

J = TypeVar("J")
R = TypeVar("R")


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Buffers:
    """Aligned buffers of one size. The last one given back is the next one out, while it is in cache."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._free: deque[Bytes] = deque()

    def take(self) -> Bytes:
        try:
            return self._free.pop()
        except IndexError:
            return memory.aligned(self._size)

    def give(self, buffer: Bytes) -> None:
        self._free.append(buffer)


def run(jobs: Iterable[J], work: Callable[[J], R], done: Callable[[R], None], *, threads: int, ahead: int) -> None:
    """Call `work` on threads, with at most `ahead` jobs drawn and not yet done.

    `jobs` is drawn from, and `done` is called in the order of the jobs, on the caller's thread.
    """
    crew = _Crew(work)
    try:
        if threads < 2 or not crew.start(threads):
            for job in jobs:
                done(work(job))
            return
        waiting: deque[SimpleQueue[R | BaseException]] = deque()
        for job in jobs:
            waiting.append(crew.submit(job))
            if len(waiting) >= ahead:
                done(_result(waiting.popleft()))
        while waiting:
            done(_result(waiting.popleft()))
    finally:
        crew.stop()


def _result(outcome: "SimpleQueue[R | BaseException]") -> R:
    result = outcome.get()
    if isinstance(result, BaseException):
        raise result
    return result


class _Crew(Generic[J, R]):
    """Plain threads, because `concurrent.futures` refuses work in an `atexit` handler, where people save."""

    def __init__(self, work: Callable[[J], R]) -> None:
        self._work = work
        self._queue: SimpleQueue[tuple[J, SimpleQueue[R | BaseException]] | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._stopped = False

    def start(self, count: int) -> bool:
        """False if the system gives us no thread at all."""
        for _ in range(count):
            self._threads.append(threading.Thread(target=self._serve, name="tensorkeep", daemon=True))
            try:
                self._threads[-1].start()
            except RuntimeError:
                self._threads.pop()
                break
        return bool(self._threads)

    def submit(self, job: J) -> "SimpleQueue[R | BaseException]":
        outcome: SimpleQueue[R | BaseException] = SimpleQueue()
        self._queue.put((job, outcome))
        return outcome

    def stop(self) -> None:
        """Wait even through a second Ctrl-C: a thread must not write to a descriptor that has been reused."""
        self._stopped = True
        interrupt = None
        for _ in self._threads:
            self._queue.put(None)
        while self._threads:
            try:
                if self._threads[-1].ident is not None:
                    self._threads[-1].join()
                self._threads.pop()
            except KeyboardInterrupt as error:
                interrupt = error
        if interrupt:
            raise interrupt

    def _serve(self) -> None:
        while (task := self._queue.get()) and not self._stopped:
            try:
                task[1].put(self._work(task[0]))
            except BaseException as error:
                task[1].put(error)
