cimport messenger._api.layer_channel as layer_channel
cimport messenger._runtime.waiting as waiting

from ..protocols.rpc cimport parse_answer, parse_value
from ._envelopes cimport EnvelopeQueue

cdef object CALL, HELD, _pack_request, end_sleep
cdef double inf


cdef class PendingCall:
    cdef public object number, deadline, kind, body, task
    cdef public bint is_wanted


cdef class CallTable:
    cdef public object failure
    cdef public Py_ssize_t places
    cdef layer_channel.LayerChannel _channel
    cdef EnvelopeQueue _envelopes
    cdef waiting.WaitQueue _queued
    cdef dict[object, PendingCall] _pending
    cdef Py_ssize_t _room, _numbered, _woken

    cpdef encode(self, method, args, kwargs)
    cdef _check_open(self)
    cpdef bint must_wait(self)
    cpdef PendingCall call(self, body)
    cpdef result_of(self, PendingCall call)
    cdef PendingCall _expect(self, deadline)
    cdef _withdraw(self, PendingCall call, error)
    cpdef cancel(self, PendingCall call)
    cdef _answer(self, PendingCall call, kind, body)
