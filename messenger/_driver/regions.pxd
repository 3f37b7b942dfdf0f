cimport messenger.protocols.connection.core as core

from .._pieces cimport Pieces
from .rail cimport RailDriver, RemoteWrite


cdef class _Use:
    cdef public RailDriver rail
    cdef public RemoteWrite write
    cdef public object pin, pieces, loan, tag
    cdef public bint is_own

    cpdef close(self)


cdef class _ZeroCopySend:
    cdef public object view, pins, released
    cdef public Py_ssize_t holds


cdef class RegionTable:
    cdef public list domains
    cdef public object bytes_written, refusal
    cdef object _runtime, _tags
    cdef core.ConnectionCore _core
    cdef public dict[object, _Use] _loans, _sources
    cdef dict[object, _ZeroCopySend] _sends

    cdef _Use _use(self, RailDriver rail, Pieces pieces, Py_ssize_t least, writable)
    cpdef lend(self, wanted, RailDriver rail)
    cpdef end_loan(self, block)
    cpdef RemoteWrite prepare(self, write, tag, RailDriver rail)
    cpdef release_source(self, source, bint is_whole)
    cpdef release_send(self, tag)
