cimport messenger.protocols.connection.core as core

from .._runtime.primitives cimport Clock
from .._runtime.scheduling cimport TimeSlice
from .._runtime.trio_internals cimport CurrentTask
from .connection cimport ConnectionDriver
from .waiters cimport Waiters

cdef int RAW


cdef class ChannelDriver:
    cdef public object number
    cdef public Waiters waiters
    cdef ConnectionDriver _driver
    cdef core.ConnectionCore _core
    cdef Clock _clock
    cdef TimeSlice _slice
    cdef CurrentTask _task
    cdef object _name, _observer

    cpdef bint needs_checkpoint(self)
    cpdef bint send_at_once(self, bytes data)
    cpdef bint try_send(self, bytes data, int kind)
    cpdef bint try_commit(self, bytes data, int kind)
    cpdef bint must_yield_after_sending(self)
    cpdef poll(self)
    cpdef try_receive(self, into)
    cdef _release_buffer(self, bint force)
