"""Zeroes the bytes of a SQLite file that hold nothing, by https://sqlite.org/fileformat2.html.

Even with `secure_delete`, SQLite leaves copies of the rows that it moves between pages, in the
space that they vacate. No statement reaches those but VACUUM, which locks out every writer while it
rewrites the whole file. So they are zeroed here. Only bytes that the format gives no meaning are
written, so neither a reader nor a crash can tell. The caller must keep checkpoints from the file.
"""

import os
import struct
from collections.abc import Iterable, Iterator

_CHUNK_PAGES = 256
# The size of a b-tree page's header, by its first byte.
_HEADER_SIZES = {2: 12, 5: 12, 10: 8, 13: 8}
_PAGE_HEADER = struct.Struct(">HHH")
# Other pages begin with a page's number, whose first byte is then too low to be one of those.
_MAX_PAGES = (2 << 24) - 1
_LOCK_BYTE = 1 << 30


class DatabaseFile:
    """The file as it stands while nothing else writes to it. Pages are numbered from 1."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._is_changed = descriptor, False
        header = self._read(0, 100)
        size, self._reserved = struct.unpack_from(">HxxB", header, 16)
        self._size: int = 65536 if size == 1 else size
        self._count, self._first_trunk, self._free_count = struct.unpack_from(">III", header, 28)
        self._has_pointer_maps = any(header[52:56])
        self._lock_page = _LOCK_BYTE // self._size + 1
        self._zeros = memoryview(bytes(self._size))

    @property
    def is_understood(self) -> bool:
        """An extension that reserves bytes in each page may keep a checksum of it there."""
        return not self._reserved and self._count <= _MAX_PAGES

    def chunks(self) -> Iterator[range]:
        """The pages, but for the first, which has only the schema, and the one for locks."""
        for first in range(1, self._count + 1, _CHUNK_PAGES):
            stop = min(first + _CHUNK_PAGES, self._count + 1)
            yield range(first + (first in (1, self._lock_page)), stop)

    def scrub_chunk(self, numbers: range) -> None:
        data = self._read((numbers.start - 1) * self._size, len(numbers) * self._size)
        for index in range(len(data) // self._size):
            if data[start := index * self._size] in _HEADER_SIZES:
                self._scrub_page(numbers[index], data[start : start + self._size])

    def scrub_pages(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            if 1 < number <= self._count:
                self.scrub_chunk(range(number, number + 1))

    def scrub_freelist(self) -> None:
        """Only a connection without `secure_delete` leaves anything there."""
        for number, used in self._freelist():
            self._zero(number, self._page(number), used, self._size)

    def sync(self) -> None:
        if self._is_changed:
            os.fsync(self._descriptor)

    def _scrub_page(self, number: int, page: bytes) -> None:
        spans = _unused_spans(page)
        stale = [it for it in spans if not page.startswith(self._zeros[: it[1] - it[0]], it[0])]
        if stale and not self._is_pointer_map(number) and _has_no_cell_in(page, spans):
            for start, stop in stale:
                self._zero(number, page, start, stop)

    def _freelist(self) -> list[tuple[int, int]]:
        """Each free page, with how many of its first bytes are in use, unless damaged."""
        found, trunk = list[tuple[int, int]](), self._first_trunk
        while 1 < trunk <= self._count and len(found) < self._free_count:
            page = self._page(trunk)
            next_trunk, count = struct.unpack_from(">II", page)
            if 8 + 4 * count > self._size:
                return []
            found.append((trunk, 8 + 4 * count))
            found += [(leaf, 0) for leaf in struct.unpack_from(f">{count}I", page, 8)]
            trunk = next_trunk
        is_whole = not trunk and len(found) == self._free_count
        return found if is_whole and all(1 < it <= self._count for it, _ in found) else []

    def _is_pointer_map(self, number: int) -> bool:
        nearest = number - (number - 2) % (self._size // 5 + 1)
        return self._has_pointer_maps and number == nearest + (nearest == self._lock_page)

    def _page(self, number: int) -> bytes:
        return self._read((number - 1) * self._size, self._size).ljust(self._size, b"\0")

    def _read(self, offset: int, size: int) -> bytes:
        os.lseek(self._descriptor, offset, os.SEEK_SET)
        return os.read(self._descriptor, size)

    def _zero(self, number: int, page: bytes, start: int, stop: int) -> None:
        zeros = self._zeros[: stop - start]
        if not page.startswith(zeros, start):
            self._is_changed = True
            os.lseek(self._descriptor, (number - 1) * self._size + start, os.SEEK_SET)
            while zeros:
                zeros = zeros[os.write(self._descriptor, zeros) :]


def pages_in_wal(path: str) -> set[int]:
    """The pages that the WAL has a version of. Its frames are those with the salt of its header."""
    numbers = set[int]()
    with open(path, "rb", buffering=0) as wal:  # SQLite keeps no lock on it, which this would drop
        if len(header := wal.read(32)) == 32:
            while len(frame := wal.read(24)) == 24 and frame[8:16] == header[16:24]:
                numbers.add(int.from_bytes(frame[:4]))
                wal.seek(int.from_bytes(header[8:12]), os.SEEK_CUR)
    return numbers


def _unused_spans(page: bytes) -> list[tuple[int, int]]:
    """A b-tree page's unallocated space, and the insides of its freeblocks, unless damaged."""
    block, cells, content = _PAGE_HEADER.unpack_from(page, 1)
    start, stop = _HEADER_SIZES[page[0]] + 2 * cells, content or 65536
    if not start <= stop <= len(page):
        return []
    spans = [(start, stop)]
    while block:
        size = int.from_bytes(page[block + 2 : block + 4])
        if not spans[-1][1] <= block <= block + size - 4 <= len(page) - 4:
            return []
        spans.append((block + 4, block + size))
        block = int.from_bytes(page[block : block + 2])
    return spans


def _has_no_cell_in(page: bytes, spans: list[tuple[int, int]]) -> bool:
    """A damaged header must not make us zero a row that could still be recovered."""
    cells = struct.unpack_from(f">{int.from_bytes(page[3:5])}H", page, _HEADER_SIZES[page[0]])
    return not any(start <= cell < stop for start, stop in spans for cell in cells)
