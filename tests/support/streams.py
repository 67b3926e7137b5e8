"""File objects that do as little as their contract allows."""

import io


class Pipe(io.RawIOBase):
    """Reads `data`, or collects writes, a few bytes at a time and without `seek` or `fileno`."""

    def __init__(self, data=b"", most=1 << 30):
        self.buffer = io.BytesIO(data)
        self.most = most

    def readinto(self, into):
        return self.buffer.readinto(memoryview(into)[: self.most])

    def write(self, data):
        return self.buffer.write(data[: self.most])


class Counting(io.BytesIO):
    """Counts what is read from it."""

    calls = total = 0

    def readinto(self, into):
        count = super().readinto(into)
        self.calls, self.total = self.calls + 1, self.total + count
        return count
