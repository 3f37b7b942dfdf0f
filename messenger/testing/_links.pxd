cimport cython

from .._runtime.primitives cimport Clock
from ._events cimport EventQueue
from ._nic cimport Nic

cdef double _RETRY_TIME
cdef Py_ssize_t _MAX_PACKET


cdef class SimulatedLink:
    cdef public SimulatedLink peer
    cdef public Nic nic
    cdef public Py_ssize_t mtu
    cdef public object _transit, _failure
    cdef public bint _has_completion
    cdef EventQueue _events
    cdef Clock _clock
    cdef object _latency, _random, _loop, _waiters, _reader
    cdef bytearray _arrived
    cdef Py_ssize_t _held, _waiting
    cdef double _busy_until, _settles_at
    cdef bint _ended, _is_read_due

    cdef bint _loses(self, Py_ssize_t size)
    @cython.locals(sent=double, due=double)
    cpdef settle(self)
    cdef _settle_at(self, double when)
    cdef _deliver(self, Py_ssize_t size, content)
    @cython.locals(start=double, due=double)
    cpdef _post(self, Py_ssize_t size, content)
    cdef _expect_reset(self, double now)
    cpdef _check(self)
    cpdef Py_ssize_t _room(self)
    cdef bint _is_readable(self)
    cpdef wake(self)
