"""What flax's `to_bytes` and `msgpack_serialize` write. It has no magic number and no checksums."""

from tensorkeep.errors import TensorkeepError
from tensorkeep.foreign import Offer
from tensorkeep.foreign.assembly import Assembled
from tensorkeep.foreign.cursor import Cursor
from tensorkeep.foreign.msgpack import Unpacker
from tensorkeep.transfer.source import Source

# A dict, a list or an array.
_FIRST_BYTES = frozenset([*range(0x81, 0x90), *range(0x91, 0xA0), 0xC7, 0xC8, 0xC9, 0xD7, 0xD8, *range(0xDC, 0xE0)])


def open_file(offer: Offer) -> Source | None:
    """It is flax's once an array turns up, or if it is a dict with names for keys and nothing after it."""
    if _FIRST_BYTES.isdisjoint(offer.prefix.first(1)):
        return None
    cursor = Cursor(offer.prefix.any_order())
    unpacker = Unpacker(cursor)
    try:
        tree = unpacker.value()
    except TensorkeepError:
        if unpacker.met_array:
            raise
        return None
    if unpacker.met_array or (type(tree) is dict and all(type(key) is str for key in tree) and cursor.at_end()):
        return Assembled("flax", offer.name, cursor.reader, cursor.position).plant(tree)
    return None
