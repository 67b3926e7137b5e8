"""Opens a checkpoint for a verb. Ranks begin only once all have opened the same one."""

from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from tensorkeep.errors import CorruptError, MismatchError
from tensorkeep.groups import group_of
from tensorkeep.groups.meeting import Meeting, Message
from tensorkeep.locations import Place
from tensorkeep.transfer.source import ReplacedError, Source

T = TypeVar("T")


def read(
    group: Any,
    place: Callable[[], Place],
    format: str | None,
    use: Callable[[Source, Meeting], T],
    narrow: Callable[[Source, Meeting], None] = lambda *_: None,
    *,
    hold: bool = False,
) -> T:
    """What one rank alone may fail to open belongs in `narrow`: `use` may call a `state_dict` that is a collective."""

    def use_together(opened: Source) -> T:
        narrow(opened, meeting)
        if meeting.size == 1:
            return use(opened, meeting)
        meeting.agree("a load's start", lambda: Message(opened.identity.encode()), refuse_other_checkpoints)
        try:
            return use(opened, meeting)
        except ReplacedError as error:  # one rank cannot start again alone
            raise CorruptError(str(error)) from None

    with Meeting(group_of(group)) as meeting:
        return place().read(format, use_together, hold=hold)


def pooled(meeting: Meeting, lines: list[str]) -> list[str]:
    """The lines of all ranks, each once."""

    def pool(said: list[Message]) -> bytes:
        found = (line for message in said for line in msgspec.msgpack.decode(message.common))
        return msgspec.msgpack.encode(list(dict.fromkeys(found)))

    if meeting.size == 1:
        return lines
    decision = meeting.agree("a survey's findings", lambda: Message(msgspec.msgpack.encode(lines)), pool)
    return msgspec.msgpack.decode(decision, type=list[str])


def refuse_other_checkpoints(said: list[Message]) -> None:
    if other := next((rank for rank, message in enumerate(said) if message != said[0]), None):
        raise MismatchError(
            f"rank 0 and rank {other} have opened different checkpoints. They were given different paths, do not "
            "share a filesystem, or a save has just replaced it."
        )
