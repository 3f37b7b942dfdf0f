cimport cython
cimport messenger.protocols.connection.core as core

from .._bytes cimport LinkIO, SocketIO
from .._pieces cimport Pieces
from .._runtime.primitives cimport Clock
from .._runtime.waiting cimport WaitQueue
from ..protocols.records cimport Encryption

cdef Py_ssize_t _GATHER_SIZE, _GATHER_PARTS, _READS_PER_TURN


cdef class RemoteWrite:
    cdef public object pin, targets, offset, ticket, then
    cdef public Pieces pieces


cdef class RailDriver:
    cdef public object link
    cdef object _runtime, _owner, _number, _waits
    cdef RemoteWrite _write
    cdef core.ConnectionCore _core
    cdef Clock _clock
    cdef public bint is_drained
    cdef list _parts, _tickets
    cdef set _tags
    cdef Encryption _encryption
    cdef WaitQueue _writer
    cdef Py_ssize_t _size
    cdef LinkIO _io
    cdef SocketIO _socket
    cdef bint _lingers, _has_ring, _blocked, _open, _was_used

    cpdef queue(self, list parts, tag=*, RemoteWrite write=*)
    cpdef transmit(self)
    cdef bint _send_write(self)
    cdef _end_write(self)
    @cython.locals(sent=Py_ssize_t)
    cdef bint _send_parts(self)
    cdef bint _send_encryption(self)
    cpdef when_written(self, RemoteWrite write, then, bint drop_rest)
    cpdef when_finished(self, ticket, then)
    cdef bint _collect_finished(self)
    cpdef rearm(self)
    @cython.locals(count=Py_ssize_t)
    cpdef Py_ssize_t read(self)
