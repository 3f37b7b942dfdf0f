cimport cython

from ..records cimport Seal
from .reader cimport RecordReader


cdef Py_ssize_t MAX_BODY, UNIT, _CACHED_CHUNK, _MAX_WINDOW
cdef double _CHUNK_TIME


cdef class Retransmittable:
    cdef public bint arrived
    cdef public Py_ssize_t size


cdef class Padding(Retransmittable):
    pass


cdef class Rail:
    cdef public object number, traits, rank, flight
    cdef public object doubted, stalled
    cdef public Seal seal
    cdef public RecordReader reader
    cdef public bint writable, dropped, drained, blocked
    cdef public long long in_flight, confirmed, received, owed, bytes_sent, bytes_received
    cdef public long long chunk_size, window
    cdef public double progress, patience
    cdef public double answered, heard, next_ping, timed_at
    cdef public double rtt, path_rtt, rate, queue_time
    cdef object _measured_at
    cdef list _samples
    cdef long long _open_window, _min_chunk
    cdef public double timed_seconds
    cdef double _timed_bytes

    cpdef double delay(self, Py_ssize_t size, double now)
    cpdef Py_ssize_t write_size(self)
    cpdef bint is_overdue(self, double now)
    @cython.locals(item=Retransmittable, size=Py_ssize_t, sent=double)
    cpdef confirm(self, long long count, double now)
    cdef _time_transfer(self, Py_ssize_t size, double seconds, bint was_full)
