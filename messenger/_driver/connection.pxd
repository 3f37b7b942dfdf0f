cimport messenger.protocols.connection.core as core_module

from .._runtime.primitives cimport Clock
from .._runtime.scheduling cimport Deferred, Spinner, TimeSlice
from .._runtime.timer cimport Timer
from .rail cimport RailDriver
from .regions cimport RegionTable
from .waiters cimport Waiters

cdef object ChannelReady
cdef Py_ssize_t _WORTH_WRITING


cdef class ConnectionDriver:
    cdef public object runtime, terms, codec, ended, finished
    cdef public dict jobs
    cdef public RegionTable regions
    cdef public core_module.ConnectionCore core
    cdef public bint flush_is_due
    cdef public list[RailDriver] _carriers
    cdef dict[object, RailDriver] _rails
    cdef dict[object, Waiters] _waiters
    cdef Clock _clock
    cdef Deferred _deferred
    cdef Timer _timer
    cdef Spinner _spinner
    cdef TimeSlice _slice
    cdef list _dropped, _stalled
    cdef set _scopes
    cdef object _on_event
    cdef bint _corked, _is_waking
    cdef Py_ssize_t _queued, _failures
    cdef double _deadline

    cpdef on_queued(self, Py_ssize_t size=*)
    cpdef uncork(self)
    cpdef flush_soon(self)
    cpdef flush(self)
    cdef _handle_events(self)
    cdef _wake(self, Waiters waiters)
    cdef bint _drop_stalled(self)
    cdef _send_records(self)
    cdef _handle(self, event)
    cpdef catch_up(self)
    cpdef bint must_yield(self)
    cdef _rearm(self)
    cpdef bint poll(self, bint spin=*)
