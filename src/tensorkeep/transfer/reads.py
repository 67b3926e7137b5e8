"""Carries out reads: few and large requests, with each chunk checked while it is in the CPU's cache."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter

import numpy as np
from msgspec import Struct

from tensorkeep import memory
from tensorkeep.errors import CorruptError
from tensorkeep.format.codec import Codec
from tensorkeep.format.header import CHUNK_BYTES, DIGEST_BYTES, chunk_count, digest
from tensorkeep.memory import BLOCK, Bytes
from tensorkeep.stores.base import Reader
from tensorkeep.transfer import workers
from tensorkeep.transfer.crc import crc32
from tensorkeep.transfer.progress import Meter
from tensorkeep.transfer.source import Extent, Source

_DISK_THREADS = 16  # requests in flight that it takes to keep a fast disk busy
_AHEAD = 16  # requests queued for each thread; they hold no memory
_LISTED_AT_ONCE = 4096  # chunks
_MOST_STAGED = 128 << 20
_LARGEST_GAP = 16 << 10  # reading over this much costs less than another request
_ALONE_FROM = 1 << 20  # from this size on, a copy costs more than a request of its own
# Over a network, it is the wait for a reply that counts.
DISTANT_THREADS = 32
_DISTANT_GAP = 256 << 10
REFETCHES = 3  # of bytes that fail their checksum, since they may have changed on the way


class Read(Struct, gc=False):
    """Bytes of one chunk, and where they go: into memory as they are, to a function, or nowhere."""

    extent: Extent
    start: int
    stop: int
    sink: Bytes | Callable[[Bytes], None] | None = None


class _Fetch(Struct, gc=False):
    """A read, with the range of its extent that it needs and where in the file that is."""

    read: Read
    start: int
    stop: int
    low: int
    high: int


@dataclass(slots=True)
class _Request:
    reader: Reader
    start: int
    stop: int
    fetches: list[_Fetch] = field(default_factory=list)


def cut(extent: Extent, start: int, stop: int, into: Bytes | None = None) -> Iterator[Read]:
    """One read for each chunk that a range of an extent touches."""
    at = start
    while at < stop:
        end = min(stop, at - at % extent.chunk_size + extent.chunk_size)
        yield Read(extent, at, end, None if into is None else into[at - start : end - start])
        at = end


def execute(
    reads: Iterable[Read], *, verify: bool = True, meter: Meter | None = None, threads: int | None = None
) -> None:
    """Carry out reads, and stop at the first damage."""

    def refuse(damage: CorruptError) -> None:
        raise CorruptError(
            f"{damage} Other tensors can still be read with only=[...]; tensorkeep.verify lists all damage."
        )

    _Transfer(reads, verify, meter or Meter(), refuse).run(threads)


def survey(reads: Iterable[Read], meter: Meter) -> list[CorruptError]:
    """Carry out all the reads, and return the damage that they met."""
    found: list[CorruptError] = []
    _Transfer(reads, True, meter, found.append).run(None)
    return found


def find_damage(source: Source, meter: Meter) -> list[str]:
    """Read all of a source, and say what is wrong with it."""
    found = []
    extents = []
    for extent in source.all_extents():
        if isinstance(extent, CorruptError):
            found.append(extent)
        else:
            extents.append(extent)
    if source.reader.size is None:
        found += _survey_pipe(extents, meter)
    else:
        found += survey((read for extent in extents for read in cut(extent, 0, extent.size)), meter)
    try:
        source.check_length()
    except CorruptError as damage:
        found.append(damage)
    return list(dict.fromkeys(map(str, found)))


def _survey_pipe(extents: list[Extent], meter: Meter) -> Iterator[CorruptError]:
    """A pipe may only claim its sizes, so its reads are listed a few at a time, and none past its end."""
    for extent in sorted(extents, key=lambda extent: extent.offset):
        step = _LISTED_AT_ONCE * extent.chunk_size
        try:
            for start in range(0, extent.size, step):
                yield from survey(cut(extent.check_present(), start, min(extent.size, start + step)), meter)
        except CorruptError as damage:
            yield damage


class _Transfer:
    def __init__(
        self, reads: Iterable[Read], verify: bool, meter: Meter, on_damage: Callable[[CorruptError], None]
    ) -> None:
        self._verify = verify
        self._meter = meter
        self._on_damage = on_damage
        self._crcs: dict[Extent, dict[int, int]] = {}  # of the chunks of extents whose CRC has yet to pass
        self._largest_packed = 0
        self._has_neighbours = workers.ranks_here() > 1
        self._requests = self._merge(reads)
        self._codec = Codec() if self._largest_packed else None
        self._scratch = workers.Buffers(self._largest_packed)
        sizes = [request.stop - request.start for request in self._requests]
        self._staging = memory.round_up(max(sizes, default=0)) + BLOCK
        self._buffers = workers.Buffers(self._staging)
        meter.expect(sum(sizes))

    def run(self, threads: int | None, refetches: int = REFETCHES) -> None:
        self._check_partly_read(threads)
        each = self._staging + 2 * self._largest_packed  # its planes, and the chunk that they make
        threads = min(threads or self._useful_threads(), max(1, _MOST_STAGED // each), len(self._requests))
        workers.run(self._requests, self._serve, self._served, threads=threads, ahead=_AHEAD * threads)
        again = set()
        for extent, chunks in self._crcs.items():
            whole = len(chunks) == chunk_count(extent.size, extent.chunk_size)  # or else it was cut short
            if whole and extent.crc and not extent.crc.accept(chunks, extent.size, extent.chunk_size):
                if refetches and extent.reader.distant:
                    extent.reader.forget()
                    again.add(extent)
                else:
                    self._on_damage(extent.damaged(0, extent.size))
        if again:
            reads = (one.read for request in self._requests for one in request.fetches if one.read.extent in again)
            _Transfer(reads, True, Meter(), self._on_damage).run(None, refetches - 1)

    def _check_partly_read(self, threads: int | None) -> None:
        """A CRC says nothing about a part, so the first read of one reads the whole."""
        for extent, chunks in list(self._crcs.items()):
            assert extent.crc
            if len(chunks) < chunk_count(extent.size, extent.chunk_size):
                del self._crcs[extent]
                with extent.crc.lock:
                    if extent.crc.chunks is None:
                        _Transfer(cut(extent, 0, extent.size), True, Meter(), self._on_damage).run(threads)
            chunks.clear()

    def _useful_threads(self) -> int:
        """Threads beyond the cores are there to wait for the disk. Copying from the cache, they evict each other."""
        requests = self._requests
        if len(requests) < 2 or not all(request.reader.parallel for request in requests):
            return 1
        if requests[0].reader.distant:
            return DISTANT_THREADS
        sample = requests[:: 1 + len(requests) // _DISK_THREADS]
        cached = all(request.reader.is_cached(request.start, request.stop - request.start) for request in sample)
        return workers.cores() if cached else workers.for_disk(_DISK_THREADS, len(requests))

    def _locate(self, read: Read) -> _Fetch:
        """It needs its whole chunk, to check or to decompress it."""
        extent, start, stop = read.extent, read.start, read.stop
        if extent.bounds is not None or (self._verify and (extent.digests or extent.crc)):
            start -= start % extent.chunk_size
            stop = min(extent.size, start + extent.chunk_size)
        if extent.bounds is None:
            return _Fetch(read, start, stop, extent.offset + start, extent.offset + stop)
        self._largest_packed = max(self._largest_packed, stop - start)
        low, high = extent.bounds[(chunk := start // extent.chunk_size) : chunk + 2]
        return _Fetch(read, start, stop, extent.offset + low, extent.offset + high)

    def _merge(self, reads: Iterable[Read]) -> list[_Request]:
        by_reader: dict[Reader, list[_Fetch]] = defaultdict(list)
        for fetch in map(self._locate, reads):
            extent = fetch.read.extent
            by_reader[extent.reader].append(fetch)
            if extent.crc and extent.crc.chunks is None and self._verify:
                self._crcs.setdefault(extent, {})[fetch.start] = 0
        requests: list[_Request] = []
        for reader, fetches in by_reader.items():
            last, last_is_large = None, False
            gap, alone_from = (_DISTANT_GAP, math.inf) if reader.distant else (_LARGEST_GAP, _ALONE_FROM)
            for fetch in sorted(fetches, key=attrgetter("low")):
                low, high, large = fetch.low, fetch.high, fetch.stop - fetch.start >= alone_from
                if last is None or not (
                    low < last.stop
                    or (not (large or last_is_large) and low - last.stop <= gap and high - last.start <= CHUNK_BYTES)
                ):
                    last, last_is_large = _Request(reader, low, high), large
                    requests.append(last)
                if high > last.stop:
                    last.stop = high
                last.fetches.append(fetch)
        return requests

    def _serve(self, request: _Request) -> tuple[int, list[CorruptError]]:
        size, damage = self._fetch(request)
        for _ in range(REFETCHES if request.reader.distant else 0):
            if not damage:
                break
            request.reader.forget()
            size, damage = self._fetch(request)
        return size, damage

    def _fetch(self, request: _Request) -> tuple[int, list[CorruptError]]:
        reader, start, size = request.reader, request.start, request.stop - request.start
        first, sink = request.fetches[0], request.fetches[0].read.sink
        direct = reader.prefers_direct(start, size, shared=self._has_neighbours and not first.read.extent.is_shard)
        if len(request.fetches) == 1 and isinstance(sink, np.ndarray) and len(sink) == first.stop - first.start:
            if first.start == 0 or first.stop == first.read.extent.size:
                memory.prefault(sink)  # huge pages rarely cover the two ends of a tensor
            if not direct and len(sink) == size:
                return size, self._deliver(request, sink[: reader.read(start, sink)], in_place=True)
        buffer = self._buffers.take()
        lead = start % BLOCK if direct else 0
        count = reader.read(start - lead, buffer[: memory.round_up(lead + size) if direct else size], direct=direct)
        damage = self._deliver(request, buffer[lead : max(lead, count)], in_place=False)
        self._buffers.give(buffer)
        return size, damage

    def _deliver(self, request: _Request, data: Bytes, *, in_place: bool) -> list[CorruptError]:
        found = []
        checked, damage, chunk = None, None, data
        scratch = self._scratch.take() if self._codec else None
        for fetch in request.fetches:
            read, start, stop, low, high = fetch.read, fetch.start, fetch.stop, fetch.low, fetch.high
            extent, sink = read.extent, None if in_place else read.sink
            if checked != (extent, start, stop):
                checked, damage = (extent, start, stop), None
                chunk = data[low - request.start : high - request.start]
                if len(chunk) < high - low:
                    damage = extent.cut_short()
                elif len(chunk) < stop - start:
                    assert self._codec and scratch is not None
                    packed, chunk = chunk, scratch[: stop - start]
                    if isinstance(sink, np.ndarray) and len(sink) == len(chunk) and len(request.fetches) == 1:
                        chunk, sink = sink, None
                    damage = None if self._codec.unpack(packed, chunk) else extent.damaged(start, stop)
                if damage := damage or self._check(extent, start, stop, chunk):
                    found.append(damage)
            if damage or sink is None:
                continue
            if isinstance(sink, np.ndarray):
                memory.copy(sink, chunk[read.start - start : read.stop - start])
            else:
                sink(chunk[read.start - start : read.stop - start])
        if scratch is not None:
            self._scratch.give(scratch)
        return found

    def _check(self, extent: Extent, start: int, stop: int, data: Bytes) -> CorruptError | None:
        if self._verify and extent.digests is not None:
            at = start // extent.chunk_size * DIGEST_BYTES
            if digest(data) != extent.digests[at : at + DIGEST_BYTES]:
                return extent.damaged(start, stop)
        elif self._verify and extent.crc:
            if extent in self._crcs:
                self._crcs[extent][start] = crc32(data)
            elif extent.crc.chunks is None or extent.crc.chunks[start] != crc32(data):
                return extent.damaged(start, stop)
        return None

    def _served(self, result: tuple[int, list[CorruptError]]) -> None:
        for damage in result[1]:
            self._on_damage(damage)
        self._meter.advance(result[0])
