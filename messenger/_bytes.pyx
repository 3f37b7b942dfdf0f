# cython: overflowcheck=False
"""All of the data path that touches memory by address. _bytes.pyi describes it.

Every offset is checked here, so the compiled Python above needs no pointer.
"""

cimport cython
from cpython.buffer cimport (
    PyBUF_SIMPLE,
    PyBUF_WRITABLE,
    PyBuffer_FillInfo,
    PyBuffer_Release,
    PyObject_GetBuffer,
)
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize, PyBytes_GET_SIZE
from cpython.mem cimport PyMem_RawFree, PyMem_RawMalloc
from cpython.ref cimport PyObject
from libc.errno cimport EBADF
from libc.stdint cimport INT64_MAX, int64_t, uint32_t, uint64_t, uintptr_t
from libc.string cimport memcpy
from posix.mman cimport MADV_HUGEPAGE, madvise
from posix.uio cimport iovec

from functools import cache


cdef extern from "<endian.h>" nogil:
    uint64_t htobe64(uint64_t)
    uint64_t htole64(uint64_t)
    uint64_t le64toh(uint64_t)

cdef extern from "<unistd.h>" nogil:
    int getpagesize()

cdef extern from "bytes.h" nogil:
    uint32_t msgr_crc32c(uint32_t crc, const void *data, size_t size)
    uint32_t msgr_crc32c_portable(uint32_t crc, const void *data, size_t size)
    ssize_t msgr_socket_send(int fd, iovec *parts, size_t count, size_t size)
    ssize_t msgr_socket_receive(int fd, void *buffer, size_t size)
    ctypedef bint flag "bool"
    int msgr_msgpack_check(
        const void *data, size_t size, size_t max_depth, size_t max_elements, flag *has_extension
    )

cdef extern from "values.h":
    struct msgr_budget:
        Py_ssize_t elements, size, largest
        PyObject *extension
        bint plain
    int msgr_measure(object value, Py_ssize_t depth, msgr_budget *budget)

cdef enum:
    HEAD = 32
    CHECKED_HEAD = 40
    FRAME_HEAD = 13
    MAX_VECTOR = 256
    LONG_ENOUGH_TO_SHARE = 64 << 10  # below this, letting go of the GIL costs more
    WORTH_COPYING = 1 << 10  # for no more, a view costs more than a copy
    MALLOC_KEEPS = 32 << 20  # glibc recycles no larger block


cdef inline void put(unsigned char *to, uint64_t value, size_t width) noexcept:
    value = htole64(value)
    memcpy(to, &value, width)


cdef inline uint64_t get(const unsigned char *source, size_t width) noexcept:
    cdef uint64_t value = 0
    memcpy(&value, source, width)
    return le64toh(value)


cdef inline int64_t get_count(const unsigned char *source) noexcept:
    """No true count gets near the limit, and so the core needs only signed arithmetic."""
    return <int64_t>min(get(source, 8), <uint64_t>INT64_MAX)


cdef int copy_out(data, Py_ssize_t start, Py_ssize_t size, void *target) except -1:
    cdef Py_buffer view
    PyObject_GetBuffer(data, &view, PyBUF_SIMPLE)
    try:
        if not 0 <= start <= view.len - size:
            raise IndexError("that lies outside the buffer")
        memcpy(target, <char *>view.buf + start, size)
    finally:
        PyBuffer_Release(&view)
    return 0


cpdef cut(data, Py_ssize_t start, Py_ssize_t end):
    if not 0 <= end - start <= WORTH_COPYING:
        return data[start:end]
    piece = PyBytes_FromStringAndSize(NULL, end - start)
    copy_out(data, start, end - start, PyBytes_AS_STRING(piece))
    return piece


# Checksums


cdef int64_t extend_crc(uint32_t crc, data) except -1:
    cdef Py_buffer view
    PyObject_GetBuffer(data, &view, PyBUF_SIMPLE)
    if view.len < LONG_ENOUGH_TO_SHARE:
        crc = msgr_crc32c(crc, view.buf, view.len)
    else:
        with nogil:
            crc = msgr_crc32c(crc, view.buf, view.len)
    PyBuffer_Release(&view)
    return crc


def crc32c(data, /):
    return extend_crc(0, data)


def crc32c_portable(bytes data not None, /):
    return msgr_crc32c_portable(0, PyBytes_AS_STRING(data), len(data))


# Records and frames, as docs/wire-protocol.md lays them out


@cython.final
cdef class Header:
    cdef void _write(self, unsigned char *head) noexcept:
        put(head, self.kind, 2)
        put(head + 2, self.unit, 2)
        put(head + 4, self.size, 4)
        put(head + 8, self.number, 8)
        put(head + 16, self.confirmed, 8)
        put(head + 24, self.acknowledged, 8)

    cdef void _read(self, const unsigned char *head) noexcept:
        self.kind = get(head, 2)
        self.unit = get(head + 2, 2)
        self.size = get(head + 4, 4)
        self.number = get_count(head + 8)
        self.confirmed = get_count(head + 16)
        self.acknowledged = get_count(head + 24)

    cpdef bytes pack(self):
        cdef unsigned char[HEAD] head
        self._write(head)
        return head[:HEAD]

    cpdef bytes pack_checked(self, list body):
        cdef unsigned char[CHECKED_HEAD] head
        cdef uint32_t crc = 0
        for part in body:
            crc = extend_crc(crc, part)
        self._write(head)
        put(head + HEAD, crc, 4)
        put(head + HEAD + 4, msgr_crc32c(0, head, HEAD + 4), 4)
        return head[:CHECKED_HEAD]

    cpdef unpack(self, data, Py_ssize_t start):
        cdef unsigned char[HEAD] head
        copy_out(data, start, HEAD, head)
        self._read(head)

    cpdef bint unpack_checked(self, data, Py_ssize_t start):
        cdef unsigned char[CHECKED_HEAD] head
        copy_out(data, start, CHECKED_HEAD, head)
        if get(head + HEAD + 4, 4) != msgr_crc32c(0, head, HEAD + 4):
            return False
        self._read(head)
        self._body_crc = get(head + HEAD, 4)
        return True

    cpdef bint matches(self, body):
        return extend_crc(0, body) == self._body_crc


cpdef bytes nonce_of(int64_t count):
    cdef unsigned char[12] nonce
    put(nonce, 0, 4)
    put(nonce + 4, le64toh(htobe64(count)), 8)
    return nonce[:12]


@cython.final
@cython.no_gc
@cython.freelist(2)
cdef class FrameCursor:
    def __cinit__(self, segment, /):
        PyObject_GetBuffer(segment, &self._segment, PyBUF_SIMPLE)
        self.left = self._segment.len

    def __dealloc__(self):
        PyBuffer_Release(&self._segment)

    cpdef bint advance(self):
        cdef const unsigned char *head = <unsigned char *>self._segment.buf
        if self.left < FRAME_HEAD:
            return False
        head += self._segment.len - self.left
        if get(head + 9, 4) > <uint64_t>(self.left - FRAME_HEAD):
            return False
        self.kind, self.channel, self.size = head[0], get(head + 1, 8), get(head + 9, 4)
        self.left -= FRAME_HEAD + self.size
        return True

    cpdef bytes payload(self):
        cdef Py_ssize_t end = self._segment.len - self.left
        return (<char *>self._segment.buf)[end - self.size : end]


cdef unsigned char *put_frame_head(bytes frame, int kind, int64_t channel, size_t size) noexcept:
    cdef unsigned char *head = <unsigned char *>PyBytes_AS_STRING(frame)
    head[0] = kind
    put(head + 1, channel, 8)
    put(head + 9, size, 4)
    return head + FRAME_HEAD


cpdef bytes frame_head(int kind, int64_t channel, Py_ssize_t size):
    head = PyBytes_FromStringAndSize(NULL, FRAME_HEAD)
    put_frame_head(head, kind, channel, size)
    return head


cdef inline unsigned char *put_length(
    unsigned char *to, unsigned char code, size_t length
) noexcept:
    """msgpack's `code`, and a length of 16 bits."""
    to[0], to[1], to[2] = code, length >> 8, length & 0xFF
    return to + 3


cpdef bytes batch_frame(int kind, int64_t channel, list batch):
    # msgpack's packer would copy each message three times.
    cdef Py_ssize_t count = len(batch), size = 1 if count < 16 else 3, length
    cdef unsigned char *at
    cdef bytes message
    for message in batch:
        size += len(message) + (2 if len(message) < 256 else 3)
    if size > 1 << 16:
        raise ValueError("the batch does not fit in a frame")
    frame = PyBytes_FromStringAndSize(NULL, FRAME_HEAD + size)
    at = put_frame_head(frame, kind, channel, size)
    if count < 16:
        at[0] = 0x90 | count
        at += 1
    else:
        at = put_length(at, 0xDC, count)
    for message in batch:
        length = len(message)
        if length < 256:
            at[0], at[1] = 0xC4, length
            at += 2
        else:
            at = put_length(at, 0xC5, length)
        memcpy(at, PyBytes_AS_STRING(message), length)
        at += length
    return frame


# Memory that messages land in


@cython.final
@cython.no_gc
cdef class _Unfilled:
    """Exports a `bytes` as writable, which is how C code builds one."""

    cdef bytes data

    def __getbuffer__(self, Py_buffer *view, int flags):
        PyBuffer_FillInfo(view, self, PyBytes_AS_STRING(self.data), len(self.data), False, flags)


cpdef tuple allocate(Py_ssize_t size):
    cdef _Unfilled owner = _Unfilled.__new__(_Unfilled)
    cdef uintptr_t start, skip
    owner.data = PyBytes_FromStringAndSize(NULL, size)
    if size >= MALLOC_KEEPS:  # so its pages are fresh, and faults would cost more than filling it
        start = <uintptr_t>PyBytes_AS_STRING(owner.data)
        skip = -start & (getpagesize() - 1)
        madvise(<void *>(start + skip), size - skip, MADV_HUGEPAGE)
    return owner.data, memoryview(owner)


@cache
def tune_malloc():
    # glibc keeps up to twice the largest block that was ever freed: mallopt(3). This one is never
    # touched, so it costs no memory.
    PyMem_RawFree(PyMem_RawMalloc(MALLOC_KEEPS - (1 << 20)))


# Links


cdef class LinkIO:
    cdef ssize_t _send(self, iovec *parts, size_t count, size_t size) noexcept nogil:
        return -EBADF

    cdef ssize_t _receive(self, void *buffer, size_t size) noexcept nogil:
        return -EBADF

    cpdef Py_ssize_t send(self, list parts) except -1:
        cdef Py_buffer[MAX_VECTOR] views
        cdef iovec[MAX_VECTOR] vector
        cdef size_t count = 0, size = 0
        cdef ssize_t sent
        try:
            for part in parts:
                PyObject_GetBuffer(part, &views[count], PyBUF_SIMPLE)
                vector[count].iov_base, vector[count].iov_len = views[count].buf, views[count].len
                size += views[count].len
                count += 1
                if count == MAX_VECTOR:
                    break
            if size < LONG_ENOUGH_TO_SHARE:
                sent = self._send(vector, count, size)
            else:
                with nogil:
                    sent = self._send(vector, count, size)
        finally:
            while count:
                count -= 1
                PyBuffer_Release(&views[count])
        if sent < 0:
            raise self._failure(-sent, "send")
        return sent

    cpdef Py_ssize_t receive_into(self, buffer) except -1:
        cdef Py_buffer room
        cdef ssize_t received
        PyObject_GetBuffer(buffer, &room, PyBUF_WRITABLE)
        with nogil:  # always, so that other threads run while this one spins
            received = self._receive(room.buf, room.len)
        PyBuffer_Release(&room)
        if received < 0:
            raise self._failure(-received, "receive")
        return received


@cython.final
cdef class SocketIO(LinkIO):
    def __cinit__(self, int fd, failure):
        self.fd, self._failure = fd, failure

    cdef ssize_t _send(self, iovec *parts, size_t count, size_t size) noexcept nogil:
        return msgr_socket_send(self.fd, parts, count, size)

    cdef ssize_t _receive(self, void *buffer, size_t size) noexcept nogil:
        return msgr_socket_receive(self.fd, buffer, size)


ctypedef ssize_t (*RingSend)(void *link, iovec *parts, size_t size) noexcept nogil
ctypedef ssize_t (*RingReceive)(void *link, void *buffer, size_t size) noexcept nogil


@cython.final
cdef class RingIO(LinkIO):
    cdef RingSend _ring_send
    cdef RingReceive _ring_receive
    cdef void *_link

    def __cinit__(self, uintptr_t send, uintptr_t receive, uintptr_t link, failure):
        self._ring_send, self._ring_receive = <RingSend>send, <RingReceive>receive
        self._link, self._failure = <void *>link, failure

    def close(self):
        self._link = NULL

    cdef ssize_t _send(self, iovec *parts, size_t count, size_t size) noexcept nogil:
        return self._ring_send(self._link, parts, size) if self._link else -EBADF

    cdef ssize_t _receive(self, void *buffer, size_t size) noexcept nogil:
        return self._ring_receive(self._link, buffer, size) if self._link else -EBADF


# Values


cdef int walk(bytes data, size_t depth, size_t elements, flag *has_extension) noexcept:
    cdef const char *start = PyBytes_AS_STRING(data)
    cdef size_t size = PyBytes_GET_SIZE(data)
    if size < LONG_ENOUGH_TO_SHARE:
        return -msgr_msgpack_check(start, size, depth, elements, has_extension)
    with nogil:
        return -msgr_msgpack_check(start, size, depth, elements, has_extension)


def check_msgpack(bytes data not None, size_t max_depth, size_t max_elements, /):
    cdef flag has_extension = False
    return walk(data, max_depth, max_elements, &has_extension)


@cython.final
cdef class ValueLimits:
    def __cinit__(self, depth, elements, size, largest, type extension not None):
        self._depth, self._elements, self._size, self._largest = depth, elements, size, largest
        self._extension = extension

    cpdef int measure(self, value) noexcept:
        cdef msgr_budget left
        left.elements, left.size, left.largest = self._elements, self._size, self._largest
        left.extension, left.plain = <PyObject *>self._extension, True
        cdef int error = msgr_measure(value, self._depth, &left)
        return -error if error else -1 if left.plain else 0

    cpdef bint is_plain_msgpack(self, bytes data):
        cdef flag has_extension = False
        if data is None or walk(data, self._depth, self._elements, &has_extension):
            return False
        return not has_extension
