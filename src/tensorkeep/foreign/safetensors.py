"""A plain safetensors file, as a dict of tensors. It has no checksums."""

from tensorkeep.errors import CorruptError, LimitError
from tensorkeep.foreign import Offer
from tensorkeep.foreign.assembly import if_installed
from tensorkeep.format import container, header, limits
from tensorkeep.format.manifest import Composite, Manifest, Node, Piece, Stored, Tensor
from tensorkeep.transfer.prefix import Prefix
from tensorkeep.transfer.source import Extent, Source


def open_file(offer: Offer) -> Source | None:
    return SafetensorsSource(offer.name, offer.prefix) if _recognises(offer.prefix) else None


def _recognises(prefix: Prefix) -> bool:
    start = bytes(prefix.first(container.LENGTH_BYTES + 1))
    # Text that happens to have a brace there does not have a zero before it.
    return start[container.LENGTH_BYTES - 1 :] == b"\0{"


class SafetensorsSource(Source):
    format = "safetensors"
    has_checksums = False

    def __init__(self, name: str, prefix: Prefix) -> None:
        raw = prefix.header()
        if raw is None:
            raise _no_header(prefix)
        fields, unparsed = container.split(raw[container.LENGTH_BYTES :])
        entries = container.parse_entries(unparsed)
        size = container.data_size(sorted(entries.values(), key=lambda entry: entry.data_offsets))
        super().__init__(name, prefix.reader, len(raw) + size)
        self.metadata = header.users_metadata(fields)
        self._extents = [
            Extent(key, prefix.reader, len(raw) + entry.data_offsets[0], entry.size, header.CHUNK_BYTES, None)
            for key, entry in entries.items()
        ]
        types = {key: container.tensor_type(key, entry) for key, entry in entries.items()}
        tensors = [Stored(dtype.name, shape, [Piece(key)]) for key, (dtype, shape) in types.items()]
        # Most files that do not say who wrote them come from torch.
        framework = if_installed("torch") if fields.get("format", "pt") == "pt" else "numpy"
        count = len(entries)
        root = Composite("dict", keys=tuple(range(count)), values=tuple(range(count, 2 * count)))
        nodes: list[Node] = [*entries, *(Tensor(number, framework) for number in range(count)), root]
        self.manifest = Manifest(2 * count, nodes, tensors)

    def extents(self, stored: int) -> list[Extent]:
        return [self._extents[stored].check_present()]


def _no_header(prefix: Prefix) -> Exception:
    length = prefix.declared_length()
    if length > limits.HEADER_BYTES:
        return LimitError(f"its header claims {length:,} bytes, and the limit is {limits.HEADER_BYTES:,}.")
    return CorruptError("the file is cut short within its header. Copy it again.")
