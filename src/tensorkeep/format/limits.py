"""The format's limits. A save refuses whatever a load would refuse."""

HEADER_BYTES = 100_000_000  # safetensors' own
MANIFEST_BYTES = 1 << 30
NESTING = 1000
RANK = 64
SIZE = (1 << 63) - 1  # of any length, stride or count of bytes, as NumPy and torch hold them
