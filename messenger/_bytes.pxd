cimport cython
from libc.stdint cimport int64_t, uint32_t
from posix.uio cimport iovec


@cython.final
cdef class Header:
    cdef public int kind
    cdef public Py_ssize_t unit, size
    cdef public int64_t number, confirmed, acknowledged
    cdef uint32_t _body_crc

    cdef void _write(self, unsigned char *head) noexcept
    cdef void _read(self, const unsigned char *head) noexcept
    cpdef bytes pack(self)
    cpdef bytes pack_checked(self, list body)
    cpdef unpack(self, data, Py_ssize_t start)
    cpdef bint unpack_checked(self, data, Py_ssize_t start)
    cpdef bint matches(self, body)


@cython.final
cdef class FrameCursor:
    cdef readonly int kind
    cdef readonly object channel
    cdef readonly Py_ssize_t size, left
    cdef Py_buffer _segment

    cpdef bint advance(self)
    cpdef bytes payload(self)


cdef class LinkIO:
    cdef object _failure

    cdef ssize_t _send(self, iovec *parts, size_t count, size_t size) noexcept nogil
    cdef ssize_t _receive(self, void *buffer, size_t size) noexcept nogil
    cpdef Py_ssize_t send(self, list parts) except -1
    cpdef Py_ssize_t receive_into(self, buffer) except -1


@cython.final
cdef class SocketIO(LinkIO):
    cdef public int fd


@cython.final
cdef class ValueLimits:
    cdef Py_ssize_t _depth, _elements, _size, _largest
    cdef type _extension

    cpdef int measure(self, value) noexcept
    cpdef bint is_plain_msgpack(self, bytes data)


cpdef bytes nonce_of(int64_t count)
cpdef bytes frame_head(int kind, int64_t channel, Py_ssize_t size)
cpdef bytes batch_frame(int kind, int64_t channel, list batch)
cpdef cut(data, Py_ssize_t start, Py_ssize_t end)
cpdef tuple allocate(Py_ssize_t size)
