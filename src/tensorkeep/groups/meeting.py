"""The rounds of one collective call: every rank speaks, rank 0 decides, and every rank hears the decision.

An error on any rank is raised on all of them, in the same round. Only opening a meeting uses the caller's
group, so its rounds may run on a thread while training does. A rank that cannot stay for a round, since it is
interrupted or has waited too long, says that it has gone, and then nobody waits for it.
"""

import errno
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, TypeVar

import msgspec
import xxhash

from tensorkeep.errors import TensorkeepError
from tensorkeep.groups.base import Group
from tensorkeep.groups.failures import Failure, gravest

T = TypeVar("T")
_LONGEST_VALUE = 2 << 20  # torch's store refuses 8 MiB, and gRPC by default 4
_COUNT_BYTES = 4
# Shares of the group's timeout. Rank 0 gives up first, so that it can tell the others who is missing.
_PATIENCE_OF_FIRST, _PATIENCE_OF_OTHERS = 0.8, 0.95
_SECONDS_TO_LEAVE = 10.0
_SECONDS_BETWEEN_LOOKS = 0.1  # for a rank that has gone, which is rare
_MOST_NAMED = 10


class Message(NamedTuple):
    common: bytes = b""  # what many ranks will say alike. It travels once for all of them.
    own: bytes = b""


class _Envelope(NamedTuple):
    topic: str
    common: str  # its hash
    own: bytes
    failure: Failure | None


class _Verdict(NamedTuple):
    decision: bytes
    failure: Failure | None
    listeners: int


class Meeting:
    """A context manager. Leaving it is a last round, in which a rank tells of any error that it has met."""

    def __init__(self, group: Group, name: str | None = None) -> None:
        self.group = group
        self.rank, self.size = group.rank, group.size
        self._name = name or f"tensorkeep/{group.fresh_name() if group.size > 1 else ''}"
        self._round = 0
        self._listeners = 0  # of the last verdict
        self._is_over = group.size == 1
        self._is_entered = False
        self._sequel: Meeting | None = None

    def sequel(self) -> "Meeting":
        """The one meeting that may follow this without a collective."""
        self._sequel = Meeting(self.group, f"{self._name}+")
        return self._sequel

    def check_presence(self) -> None:
        """Raise the error of a rank that has gone, if one has."""
        with _unless(None):
            if self.size > 1 and (failure := self._farewell()):
                raise failure.error()

    def agree(
        self,
        topic: str,
        speak: Callable[[], Message | None] = Message,
        decide: Callable[[list[Message]], bytes | None] = lambda _: None,
    ) -> bytes:
        """Call `speak` here and, once every rank has, `decide` on rank 0. Return its decision."""
        if self.size == 1:
            return decide([speak() or Message()]) or b""
        error: BaseException | None = None
        self._round, self._listeners, self._is_over = self._round + 1, 0, True
        try:
            try:
                message = speak() or Message()
            except Exception as caught:
                message, error = Message(), caught
            with _unless(error):
                self._post(topic, message, error)
                verdict, own = self._chair(decide) if self.rank == 0 else (self._listen(), None)
        except BaseException as caught:  # such as an interrupt, which waits for nobody
            self._go(caught)
            raise
        self._listeners, error = verdict.listeners, own or error
        if verdict.failure is None:
            self._is_over = False
            return verdict.decision
        if error and Failure.of(self.rank, error).is_like(verdict.failure):
            raise error
        raise verdict.failure.error() from error

    def ask_first(self, topic: str, answer: Callable[[], T], kind: Any) -> T:
        """What `answer` gives on rank 0, as a value of the type `kind`."""
        decision = self.agree(topic, decide=lambda _: msgspec.msgpack.encode(answer()))
        decoded: T = msgspec.msgpack.decode(decision, type=kind)
        return decoded

    def __enter__(self) -> "Meeting":
        self._is_entered = True
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        def speak() -> None:
            if error:
                raise error

        try:
            if error and self._sequel and not self._sequel._is_entered:
                self._sequel._go(error)  # the others may have begun it
            if not self._is_over:
                self.agree("the end of the call", speak)
        finally:
            if self._listeners:
                with suppress(RuntimeError):  # the outcome is known by now
                    self._leave()

    def _key(self, part: object, back: int = 0) -> str:
        return f"{self._name}/{self._round - back}/{part}"

    def _go(self, error: BaseException) -> None:
        with suppress(RuntimeError):
            if self.size > 1 and not self._farewell():
                self.group.board.set(f"{self._name}/gone", msgspec.msgpack.encode(Failure.of(self.rank, error)))

    def _farewell(self) -> Failure | None:
        board, key = self.group.board, f"{self._name}/gone"
        return msgspec.msgpack.decode(board.get([key])[0], type=Failure) if board.has(key) else None

    def _post(self, topic: str, message: Message, error: BaseException | None) -> None:
        board, common = self.group.board, xxhash.xxh3_128_hexdigest(message.common) if message.common else ""
        if common and board.count(self._key(f"said-{common}")) == 1:
            self._put(self._key(common), message.common)
        failure = Failure.of(self.rank, error) if error else None
        self._put(self._key(self.rank), msgspec.msgpack.encode(_Envelope(topic, common, message.own, failure)))
        if board.count(self._key("spoken")) == self.size:
            board.set(self._key("all"), b"1")

    def _chair(self, decide: Callable[[list[Message]], bytes | None]) -> tuple[_Verdict, BaseException | None]:
        board, absent = self.group.board, []
        if not self._wait(self._key("all"), _PATIENCE_OF_FIRST * self.group.timeout):
            absent = [rank for rank in range(self.size) if not board.has(self._key(rank))]
        keys = [self._key(rank) for rank in sorted({*range(self.size)} - {*absent})]
        envelopes = [msgspec.msgpack.decode(value, type=_Envelope) for value in self._take(keys)]
        hashes = list({envelope.common for envelope in envelopes} - {""})
        commons = {"": b"", **dict(zip(hashes, self._take([*map(self._key, hashes)]), strict=True))}
        decision, error = b"", None
        failure = gravest(envelope.failure for envelope in envelopes if envelope.failure)
        try:
            if gone := self._farewell():
                failure = gone
            elif absent:
                self._go(timeout := _timeout(absent))
                raise timeout
            if not failure:
                _refuse_other_topics(envelopes)
                decision = decide([Message(commons[one.common], one.own) for one in envelopes]) or b""
        except BaseException as caught:
            failure, error = Failure.of(0, caught), caught
        verdict = _Verdict(decision, failure, len(envelopes))
        self._put(self._key("verdict"), msgspec.msgpack.encode(verdict))
        for part in ("spoken", "all", 0, *hashes, *(f"said-{common}" for common in hashes)):
            board.delete(self._key(part))
        if not absent:
            board.delete(self._key("verdict", back=1))
        return verdict, error

    def _listen(self) -> _Verdict:
        if not self._wait(self._key("verdict"), _PATIENCE_OF_OTHERS * self.group.timeout):
            self.check_presence()
            raise _timeout([0])
        (value,) = self._take([self._key("verdict")], keep=True)
        self.group.board.delete(self._key(self.rank))
        return msgspec.msgpack.decode(value, type=_Verdict)

    def _leave(self) -> None:
        """The board may live in rank 0's process, which therefore leaves last."""
        board = self.group.board
        if board.count(self._key("leaving")) == self._listeners:
            board.set(self._key("left"), b"1")
        if self.rank == 0 and self._wait(self._key("left"), min(_SECONDS_TO_LEAVE, self.group.timeout / 10)):
            for part in ("leaving", "left", *(["verdict"] if self._listeners == self.size else [])):
                board.delete(self._key(part))

    def _wait(self, key: str, seconds: float) -> bool:
        """False once a rank has gone. It asks again and again, since a blocking wait would hold the connection."""
        start = looked = time.monotonic()
        pause = 0.0002
        while not self.group.board.has(key):
            if (now := time.monotonic()) > start + seconds:
                return False
            if now > looked + _SECONDS_BETWEEN_LOOKS + 10 * pause:
                looked = now
                if self._farewell():
                    return False
            time.sleep(pause)
            pause = min(1.2 * pause, 0.01 + 0.0001 * self.size)
        return True

    def _put(self, key: str, value: bytes) -> None:
        """The first part goes last, and says how many others there are."""
        starts = range(_LONGEST_VALUE, len(value), _LONGEST_VALUE)
        for number, start in enumerate(starts):
            self.group.board.set(f"{key}.{number}", value[start : start + _LONGEST_VALUE])
        self.group.board.set(key, len(starts).to_bytes(_COUNT_BYTES, "little") + value[:_LONGEST_VALUE])

    def _take(self, keys: list[str], *, keep: bool = False) -> list[bytes]:
        board, values = self.group.board, []
        for key, first in zip(keys, board.get(keys), strict=True):
            others = [f"{key}.{number}" for number in range(int.from_bytes(first[:_COUNT_BYTES], "little"))]
            values.append(b"".join([first[_COUNT_BYTES:], *(board.get([other])[0] for other in others)]))
            for other in () if keep else others:
                board.delete(other)
        return values


@contextmanager
def _unless(error: BaseException | None) -> Iterator[None]:
    """When the board fails, a rank's own error says more."""
    try:
        yield
    except RuntimeError as lost:
        raise error or ConnectionError(f"the ranks have lost touch, perhaps since rank 0 died: {lost}") from lost


def _timeout(ranks: list[int]) -> TimeoutError:
    named = ", ".join(map(str, ranks[:_MOST_NAMED])) + (", ..." if len(ranks) > _MOST_NAMED else "")
    return TimeoutError(
        errno.ETIMEDOUT,
        f"No word came from rank {named} within the group's timeout. It has died, or needs a longer timeout.",
    )


def _refuse_other_topics(envelopes: list[_Envelope]) -> None:
    for rank, envelope in enumerate(envelopes):
        if envelope.topic != envelopes[0].topic:
            raise TensorkeepError(
                f"the ranks are not making the same call: rank 0 is at {envelopes[0].topic}, and rank {rank} at "
                f"{envelope.topic}. With group=, every rank must make each call, with the same options."
            )
