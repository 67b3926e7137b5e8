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
    (rb"7z\xbc\xaf\x27\x1c", "a 7-Zip archive", _UNPACK),
    (rb"\x04\x22\x4d\x18", "an LZ4 archive", _UNPACK),
    (rb"PK\x03\x04.{26}metadata\.json.*keras_version", "a Keras archive", _OWN_LIBRARY),
    (rb"PK\x03\x04.{26}schema\.json", "a skops archive", _OWN_LIBRARY),
    (rb"PK(\x03\x04|\x05\x06)", "a zip archive of something other than torch's or NumPy's files", _UNPACK),
    (rb"GGUF", "a GGUF file", _OWN_LIBRARY),
    (rb"lmgg|fmgg|tjgg", "a GGML file", _OWN_LIBRARY),
    (rb"\x89HDF", "an HDF5 file", _OWN_LIBRARY),
    (rb"MATLAB \d", "a MATLAB file", _OWN_LIBRARY),
    (rb".{4}TFL3", "a TensorFlow Lite model", _OWN_LIBRARY),
    (rb".{4}ET\d\d", "an ExecuTorch program", _OWN_LIBRARY),
    (rb'model_checkpoint_path: "', "the list of a TensorFlow run's checkpoints", _OWN_LIBRARY),
    (rb"\x08\x01\x12.{1,5}\n.{1,5}(\*\x05serve|\x12.{1,5}\n)", "a TensorFlow SavedModel", _OWN_LIBRARY),
    # Its IR version, and then its producer's name or its graph.
    (rb"\x08[\x03-\x14](\x12[\x01-\x40][ -~]|\x3a.{1,5}\n)", "an ONNX model", _OWN_LIBRARY),
    (rb"PAR1", "a Parquet file", _OWN_LIBRARY),
    (rb"\x0c\xdb(\x3a\x2a|\x20\xde)", "one file of an Orbax checkpoint", "Give the path of its folder."),
    (
        rb'(\xef\xbb\xbf)?\s*\{\s*"',
        "a JSON document with no weight_map",
        "Give the path of the weights or of their folder. If a download got an error reply, download it again.",
    ),
)


def explain(start: bytes) -> TensorkeepError:
    """The error for a file that begins with `start`, which is all of it if that is under `LOOK_BYTES`."""
    if not start:
        return CorruptError("the file is empty. Whatever wrote or copied it did not finish.")
    for pattern, what, cure in _KNOWN:
        if re.match(pattern, start, re.DOTALL):
            return FormatError(f"this is {what}, which tensorkeep does not read. {cure}")
    if not any(start):
        return CorruptError("the file begins with nothing but zeros. Whatever wrote or copied it did not finish.")
    if header.could_be_start(start):
        return CorruptError(f"the file is cut short after {len(start)} bytes. Copy it again.")
    return FormatError(f"this is not a checkpoint in any format that tensorkeep reads. It begins with {start[:32]!r}.")
