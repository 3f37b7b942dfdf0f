cimport cython
cimport messenger._api.layer_channel as layer_channel

from ..protocols.rpc cimport parse_request
from ._envelopes cimport EnvelopeQueue, room_in
from ._jobs cimport Job, JobQueue
from ._runner cimport Runner

cdef int CALL, CANCEL, NOTIFY, RESULT, TINY, _MAX_OPEN
cdef object _pack_answer
cdef double inf


cdef class SharedServer:
    cdef layer_channel.LayerChannel _channel
    cdef Runner _runner
    cdef JobQueue _queue
    cdef EnvelopeQueue _envelopes
    cdef dict _open, _answered
    cdef object _held, _last_read, _failure, _changed, _on_answer
    cdef long long _last_result
    cdef bint _hears_notices, _is_leaving, _is_draining, _is_refusing, _has_ended

    cdef bint _is_drained(self)
    @cython.locals(kind=int, seconds=double, job=Job)
    cdef _on_request(self, message, double now)
    cdef _cancel(self, number)
    @cython.locals(kind=int)
    cpdef _answer_job(self, Job job, tuple answer)
    cdef _remember(self, Job job)
    cdef _answer(self, number, tuple answer)
