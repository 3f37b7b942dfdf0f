class Pieces:
    """Scattered pieces of some memory, taken in order as one run of bytes. Neighbours are merged.

    It holds the view that it was given and no other, so releasing that one lets go of the memory.
    """

    @property
    def memory(self) -> memoryview | None:
        """None if they lie in the peer's."""

    def __len__(self) -> int:
        """In bytes."""

    def __getitem__(self, part: slice) -> Pieces: ...
    def __setitem__(self, part: slice, data: bytes | memoryview) -> None: ...
    def cut(self, start: int, end: int) -> Pieces:
        """`self[start:end]`, which must lie inside it."""

    def count(self) -> int: ...
    def size_of_first(self, count: int) -> int: ...
    def address(self) -> int:
        """Of the first."""

    def gather(self) -> bytes: ...
    def pack(self, addresses: bool = False) -> bytes:
        """The offset, or the address, and then the size of each, as little-endian u64."""

def all_of(memory: memoryview) -> Pieces: ...
def select(memory: memoryview | None, limit: int, offsets: bytes, sizes: bytes) -> Pieces:
    """From two arrays of int64. IndexError has the number of a piece that is out of bounds."""

def unpack_pieces(memory: memoryview, data: bytes) -> Pieces:
    """Undo `pack`. Raises IndexError as `select` does, and ValueError if it is malformed."""

def address_of(memory: memoryview) -> int: ...
def tagged_view(buffer: object, pins: object) -> memoryview:
    """A flat view of a contiguous buffer, whose `obj` has these as `__pins__`."""
