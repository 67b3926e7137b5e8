"""Says what a checkpoint of any format holds, and whether it is sound. No framework is imported, and nothing built."""

from collections.abc import Callable, Container, Hashable, Iterator
from contextlib import suppress
from typing import NamedTuple

from tensorkeep.errors import CorruptError, FormatError, printable
from tensorkeep.inspecting import finite, steps
from tensorkeep.inspecting.contents import Contents
from tensorkeep.inspecting.finite import NotFinite
from tensorkeep.locations import Location, Place
from tensorkeep.transfer import reads
from tensorkeep.transfer.progress import Meter, Progress, metering
from tensorkeep.transfer.source import Extent, Source
from tensorkeep.tree.selection import Selection


class Description(NamedTuple):
    format: str
    checksums: bool
    metadata: dict[str, str]
    stored_bytes: int | None  # of its files, for a checkpoint of ours
    contents: Contents
    damage: list[str]  # that shows without reading a tensor


class Verdict(NamedTuple):
    format: str | None  # None if the damage is in the index
    checksums: bool | None
    tensors: int
    nbytes: int
    damage: list[str]
    not_finite: list[NotFinite] | None  # None unless it was asked for

    @property
    def ok(self) -> bool:
        return not self.damage and not self.not_finite


def series_at(location: Location) -> steps.Root | None:
    return steps.root_at(Place(location, "read"))


def describe(
    location: Location, *, subtree: str | None = None, only: list[str] | None = None, format: str | None = None
) -> Description:
    """Reads the index only."""

    def read(source: Source) -> Description:
        selection = Selection(source.manifest, subtree)
        if only is not None:
            selection.keep(only)
        manifest, damage, stored, packed = source.manifest, [], None, {}
        lost: set[int] = set()
        try:
            source.check_length()
        except CorruptError as error:
            damage.append(str(error))
            lost = set(_stand_ins(source))
        if source.format == "tensorkeep" and subtree is None and only is None:
            stored = source.end + sum(file.size for file in manifest.files or ())
            if stored < sum(tensor.nbytes for tensor in manifest.tensors):
                packed = dict(_stored_sizes(source))
        contents = Contents(manifest, selection.nodes, selection.root, packed, lost)
        return Description(source.format, source.has_checksums, source.metadata, stored, contents, damage)

    return Place(location, "read").read(format, read)


def examine(
    location: Location, *, finite_only: bool = False, format: str | None = None, progress: Progress = None
) -> Verdict:
    """Reads every byte. With `finite_only`, a NaN or an infinity is a fault too."""
    return _examine(Place(location, "read"), format, finite_only, progress, reads.find_damage)


def examine_steps(
    root: steps.Root, *, finite_only: bool = False, progress: Progress = None
) -> Iterator[tuple[int, Verdict]]:
    """Oldest first. A file that was sound in an earlier step is not read again."""
    sound: set[Hashable] = set()

    for step in sorted(root.listing.committed + root.listing.lost):

        def find_damage(source: Source, meter: Meter, step: int = step) -> list[str]:
            stamps = root.stamps(step, source)
            damage = _damage_outside(source, {name for name, stamp in stamps.items() if stamp in sound}, meter)
            sound.update(() if damage else stamps.values())
            return damage

        try:
            verdict = _examine(Place(root.path(step), "read"), None, finite_only, progress, find_damage)
        except (OSError, FormatError):
            if not root.is_gone(step):
                raise
            continue
        if verdict.ok or step in root.listing.lost or not root.is_gone(step):
            yield step, verdict


def _examine(
    place: Place,
    format: str | None,
    finite_only: bool,
    progress: Progress,
    find_damage: Callable[[Source, Meter], list[str]],
) -> Verdict:
    def read(source: Source) -> Verdict:
        with metering(progress, "verifying") as meter:
            damage = find_damage(source, meter)
        found = None
        if finite_only:
            with metering(progress, "searching") as meter:
                found = finite.search(source, meter, damaged=bool(damage))
        manifest = source.manifest
        count = len(Contents(manifest, manifest.nodes, manifest.root, {}).distinct)
        nbytes = sum(stored.nbytes for stored in manifest.tensors)
        return Verdict(source.format, source.has_checksums, count, nbytes, damage, found)

    try:
        return place.read(format, read, hold=finite_only)
    except CorruptError as error:
        return Verdict(None, None, 0, 0, [str(error).removeprefix(f"{printable(place.name)}: ")], None)


def _damage_outside(source: Source, files: Container[str], meter: Meter) -> list[str]:
    """Anything that is wrong gets the full survey, which alone words the findings."""
    with suppress(CorruptError):
        source.check_length()
        extents = list(source.all_extents())
        rest = (one for one in extents if isinstance(one, Extent) and one.file not in files)
        wanted = (read for extent in rest for read in reads.cut(extent, 0, extent.size))
        if all(isinstance(one, Extent) for one in extents) and not reads.survey(wanted, meter):
            return []
    return reads.find_damage(source, meter)


def _stand_ins(source: Source) -> Iterator[int]:
    """The empty tensors that take the place of values of which only the path is known."""
    for number, stored in enumerate(source.manifest.tensors):
        if not stored.nbytes:
            try:
                source.extents(number)
            except CorruptError:
                yield number


def _stored_sizes(source: Source) -> Iterator[tuple[int, int]]:
    for number in range(len(source.manifest.tensors)):
        with suppress(CorruptError):
            yield number, sum(part.stored_size for extent in source.extents(number) for part in extent.parts())
