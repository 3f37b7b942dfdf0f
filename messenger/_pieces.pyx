# cython: overflowcheck=False
"""Scattered pieces of memory, and the loops over them. _pieces.pyi describes it.

A table has an entry for each piece: its offset in the memory, and where it ends in the run of all
of them. Every piece is checked when its table is made, and slices share that table.
"""

cimport cython
from cpython.buffer cimport (
    PyBUF_ANY_CONTIGUOUS,
    PyBUF_SIMPLE,
    PyBUF_WRITABLE,
    PyBuffer_FillInfo,
    PyBuffer_Release,
    PyObject_GetBuffer,
)
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize, PyBytes_GET_SIZE
from libc.stdint cimport INT64_MAX, int64_t, uint64_t
from libc.string cimport memcpy


cdef extern from "<endian.h>" nogil:
    uint64_t htole64(uint64_t)
    uint64_t le64toh(uint64_t)

cdef enum:
    LONG_ENOUGH_TO_SHARE = 64 << 10  # below this, letting go of the GIL costs more


cdef struct Run:
    uint64_t offset, size


cdef void copy_pieces(
    const Entry *entry, int64_t position, int64_t end, char *memory, char *flat, bint scatter
) noexcept nogil:
    """`entry` holds `position`, and is never the first of its table."""
    cdef char *piece
    cdef int64_t size
    while position < end:
        piece = memory + entry.offset + (position - (entry - 1).end)
        size = min(entry.end, end) - position
        if scatter:
            memcpy(piece, flat, size)
        else:
            memcpy(flat, piece, size)
        flat += size
        position += size
        entry += 1


@cython.final
cdef class Pieces:
    def __init__(self):
        raise TypeError("use select or all_of")

    def __len__(self):
        return self._size

    def __getitem__(self, slice part not None):
        start, end, _ = part.indices(self._size)
        return self.cut(start, max(start, end))

    def __setitem__(self, slice part not None, data):
        cdef Pieces target = self[part]
        cdef Py_buffer source
        PyObject_GetBuffer(data, &source, PyBUF_SIMPLE)
        try:
            if source.len != target._size:
                raise ValueError("the sizes differ")
            target._copy(<char *>source.buf, True)
        finally:
            PyBuffer_Release(&source)

    cdef Py_ssize_t _find(self, Py_ssize_t position) noexcept:
        """The first entry that ends after it."""
        cdef const Entry *table = <Entry *>PyBytes_AS_STRING(self._table)
        cdef Py_ssize_t low = 1, high = PyBytes_GET_SIZE(self._table) // sizeof(Entry), middle
        while low < high:
            middle = (low + high) >> 1
            if table[middle].end > position:
                high = middle
            else:
                low = middle + 1
        return low

    cdef _copy(self, char *flat, bint scatter):
        cdef const Entry *first = <Entry *>PyBytes_AS_STRING(self._table) + self._find(self._start)
        cdef int64_t start = self._start, end = self._start + self._size
        cdef Py_buffer view
        PyObject_GetBuffer(self.memory, &view, PyBUF_WRITABLE if scatter else PyBUF_SIMPLE)
        if self._size < LONG_ENOUGH_TO_SHARE:
            copy_pieces(first, start, end, <char *>view.buf, flat, scatter)
        else:
            with nogil:
                copy_pieces(first, start, end, <char *>view.buf, flat, scatter)
        PyBuffer_Release(&view)

    cpdef Pieces cut(self, Py_ssize_t start, Py_ssize_t end):
        if not 0 <= start <= end <= self._size:
            raise IndexError("that lies outside the pieces")
        return make(self.memory, self._table, self._start + start, end - start)

    cpdef Py_ssize_t count(self):
        if not self._size:
            return 0
        return self._find(self._start + self._size - 1) - self._find(self._start) + 1

    cpdef Py_ssize_t size_of_first(self, Py_ssize_t count):
        cdef const Entry *table = <Entry *>PyBytes_AS_STRING(self._table)
        if count >= self.count():
            return self._size
        return table[self._find(self._start) + count - 1].end - self._start if count > 0 else 0

    cpdef size_t address(self) except? 0:
        cdef const Entry *entry = <Entry *>PyBytes_AS_STRING(self._table) + self._find(self._start)
        if not self._size:
            raise IndexError("there is no piece")
        return address_of(self.memory) + entry.offset + self._start - (entry - 1).end

    cpdef bytes gather(self):
        data = PyBytes_FromStringAndSize(NULL, self._size)
        self._copy(PyBytes_AS_STRING(data), False)
        return data

    cpdef bytes pack(self, bint addresses=False):
        cdef const Entry *entry = <Entry *>PyBytes_AS_STRING(self._table) + self._find(self._start)
        cdef uint64_t base = address_of(self.memory) if addresses else 0
        cdef int64_t position = self._start, end = self._start + self._size
        data = PyBytes_FromStringAndSize(NULL, self.count() * sizeof(Run))
        cdef Run *run = <Run *>PyBytes_AS_STRING(data)
        while position < end:
            run.offset = htole64(base + entry.offset + position - (entry - 1).end)
            run.size = htole64(min(entry.end, end) - position)
            position = entry.end
            entry += 1
            run += 1
        return data


cdef Pieces make(memory, bytes table, Py_ssize_t start, Py_ssize_t size):
    cdef Pieces pieces = Pieces.__new__(Pieces)
    pieces.memory, pieces._table, pieces._start, pieces._size = memory, table, start, size
    return pieces


cdef Pieces build(
    memory, int64_t limit, const int64_t *offsets, const int64_t *sizes, size_t step, size_t count
):
    table = PyBytes_FromStringAndSize(NULL, (count + 1) * sizeof(Entry))
    cdef Entry *first = <Entry *>PyBytes_AS_STRING(table)
    cdef Entry *last = first
    cdef int64_t offset, size, next_offset = -1
    cdef size_t number
    first.offset = first.end = 0
    for number in range(count):
        offset, size = offsets[number * step], sizes[number * step]
        if offset < 0 or size < 0 or size > limit - offset or size > INT64_MAX - last.end:
            raise IndexError(number)
        if size:
            if offset != next_offset:
                last += 1
                last.offset, last.end = offset, (last - 1).end
            last.end += size
            next_offset = offset + size
    return make(memory, table[: (last - first + 1) * sizeof(Entry)], 0, last.end)


cdef int64_t size_of(memory) except -1:
    if type(memory) is not memoryview:  # nothing else is sure to keep its size
        raise TypeError("pieces lie in a memoryview")
    return memory.nbytes


cpdef Pieces all_of(memory):
    cdef int64_t offset = 0, size = size_of(memory)
    return build(memory, size, &offset, &size, 1, 1)


def select(memory, int64_t limit, bytes offsets not None, bytes sizes not None):
    if len(offsets) != len(sizes) or limit < 0 or (memory is not None and limit > size_of(memory)):
        raise ValueError("the arguments disagree")
    cdef const int64_t *first = <int64_t *>PyBytes_AS_STRING(offsets)
    return build(memory, limit, first, <int64_t *>PyBytes_AS_STRING(sizes), 1, len(sizes) >> 3)


def unpack_pieces(memory, bytes data not None):
    cdef size_t number, count = len(data) // sizeof(Run)
    if len(data) % sizeof(Run):
        raise ValueError("a list of pieces is cut short")
    native = PyBytes_FromStringAndSize(NULL, len(data))
    cdef int64_t *words = <int64_t *>PyBytes_AS_STRING(native)
    for number in range(2 * count):
        words[number] = le64toh((<uint64_t *>PyBytes_AS_STRING(data))[number])
    return build(memory, size_of(memory), words, words + 1, 2, count)


cpdef size_t address_of(memory) except? 0:
    cdef Py_buffer view
    PyObject_GetBuffer(memory, &view, PyBUF_SIMPLE)
    cdef size_t address = <size_t>view.buf
    PyBuffer_Release(&view)
    return address


@cython.final
@cython.no_gc
cdef class _Tagged:
    cdef readonly object __pins__
    cdef Py_buffer whole

    def __getbuffer__(self, Py_buffer *view, int flags):
        PyBuffer_FillInfo(view, self, self.whole.buf, self.whole.len, self.whole.readonly, flags)

    def __dealloc__(self):
        PyBuffer_Release(&self.whole)


def tagged_view(buffer, pins):
    cdef _Tagged owner = _Tagged.__new__(_Tagged)
    PyObject_GetBuffer(buffer, &owner.whole, PyBUF_ANY_CONTIGUOUS)
    owner.__pins__ = pins
    return memoryview(owner)
