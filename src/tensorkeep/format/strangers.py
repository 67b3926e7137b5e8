"""Says what a file is, when it is not one that we read."""

import re

from tensorkeep.errors import CorruptError, FormatError, TensorkeepError
from tensorkeep.format import header

LOOK_BYTES = 512

_UNPACK = "Unpack it first."
_OWN_LIBRARY = "Load it with its own library, and save what that gives."
_KNOWN = (
    (
        rb"(\xef\xbb\xbf)?version https://(git-lfs|hawser)\.",
        "a Git LFS pointer",
        "Fetch the real file with `git lfs pull`.",
    ),
    (
        rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|!--|html|head|body|title|meta|script)",
        "an HTML page",
        "A download probably got a sign-in or error page: download it again.",
    ),
    (rb"(\xef\xbb\xbf)?\s*<\?xml", "an XML document", "A download probably got an error reply: download it again."),
    (rb"\x1f\x8b", "a gzip archive", "Unpack it first, or pass gzip.open(...)."),
    (rb".{257}ustar", "a tar archive", _UNPACK),
    (rb"\x28\xb5\x2f\xfd", "a zstd archive", _UNPACK),
    (rb"\xfd7zXZ", "an xz archive", _UNPACK),
    (rb"BZh[1-9]", "a bzip2 archive", _UNPACK),
    (rb"PK\x03\x04.{26}[^\0]*?data\.pkl", "a torch.save file, which this release does not read", _OWN_LIBRARY),
    (rb"PK\x03\x04.{26}[^\0]*?\.npy", "a NumPy .npz file, which this release does not read", _OWN_LIBRARY),
    (rb"PK(\x03\x04|\x05\x06)", "a zip archive", _UNPACK),
    (rb"\x80[\x02-\x05]", "a pickle or an old torch.save file, which this release does not read", _OWN_LIBRARY),
    (rb"\x93NUMPY", "a NumPy .npy file, which this release does not read", _OWN_LIBRARY),
    (rb"GGUF", "a GGUF file", _OWN_LIBRARY),
    (rb"\x89HDF", "an HDF5 file", _OWN_LIBRARY),
)


def explain(start: bytes) -> TensorkeepError:
    """The error for a file that begins with `start`, which is all of it if that is under `LOOK_BYTES`."""
    if not start:
        return CorruptError("the file is empty. Whatever wrote or copied it did not finish.")
    for pattern, what, cure in _KNOWN:
        if re.match(pattern, start, re.DOTALL):
            return FormatError(f"this is {what}, not a tensorkeep checkpoint. {cure}")
    if not any(start):
        return CorruptError("the file begins with nothing but zeros. Whatever wrote or copied it did not finish.")
    if header.could_be_start(start):
        return CorruptError(f"the file is cut short after {len(start)} bytes. Copy it again.")
    return FormatError(f"this is not a checkpoint in any format that tensorkeep reads. It begins with {start[:32]!r}.")
