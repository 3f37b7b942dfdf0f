cimport messenger.protocols.connection.core as core

from .._driver.channel cimport ChannelDriver
from .._driver.codec cimport Codec
from .._driver.connection cimport ConnectionDriver
from .._runtime.primitives cimport Clock
from .._runtime.scheduling cimport Spinner, TimeSlice
from .._runtime.trio_internals cimport CurrentTask

cdef int RAW, _BATCH, _MAX_UNSENT


cdef class LayerChannel:
    cdef public object public, features, observer
    cdef public Py_ssize_t max_inline
    cdef public Clock clock
    cdef public CurrentTask current_task
    cdef ChannelDriver _end
    cdef ConnectionDriver _driver
    cdef core.ConnectionCore _core
    cdef Codec _codec
    cdef TimeSlice _slice
    cdef Spinner _spinner
    cdef int _batched

    cpdef encode(self, message, Py_ssize_t max_whole)
    cpdef decode(self, data)
    cpdef bint try_send(self, data, bint more=*)
    cpdef bint is_backed_up(self)
    cpdef bint is_connected(self)
    cpdef bint is_sending(self)
    cpdef write_now(self)
    cpdef bint has_unread(self)
    cpdef take(self)
    cpdef bint poll(self)
    cpdef on_woken(self)
    cpdef bint must_yield(self)
