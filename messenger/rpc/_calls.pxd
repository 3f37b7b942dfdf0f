cimport cython
cimport messenger._api.layer_channel as layer_channel

from ..protocols.rpc cimport parse_answer
from ._envelopes cimport EnvelopeQueue
from ._waiting cimport CallQueue, PendingCall

cdef int CALL, HELD, MAX_UNANSWERED, NOTIFY, REFUSED, TINY, _MAX_SHARED_SIZE
cdef object _pack_request
cdef double inf


cdef class CallTable:
    cdef public object connection, large, idempotent, failure
    cdef public layer_channel.LayerChannel channel
    cdef public dict notifiers
    cdef public bint is_served
    cdef EnvelopeQueue _envelopes
    cdef CallQueue _queue
    cdef dict[object, PendingCall] _pending
    cdef object _on_change, _last_read
    cdef Py_ssize_t _room, _places, _size, _numbered, _woken
    cdef bint _has_ended, _was_usable

    cpdef bint is_usable(self)
    cpdef Py_ssize_t count_open(self)
    cpdef check_open(self)
    cpdef Py_ssize_t room(self)
    @cython.locals(call=PendingCall)
    cpdef PendingCall submit(self, int request, body, double now, double deadline)
    cdef bint _try_send(self, PendingCall call, double now, bint more)
    @cython.locals(call=PendingCall)
    cdef _send_queued(self, double now)
    cpdef on_woken(self)
    cpdef abandon(self, PendingCall call)
    cdef _free(self, PendingCall call)
    @cython.locals(call=PendingCall)
    cdef _on_answer(self, int kind, number, body, double now)
    cdef _conclude(self, PendingCall call, int kind, body)
