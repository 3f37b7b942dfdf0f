cimport messenger._api.layer_channel as layer_channel

from ..protocols.rpc cimport parse_invocation
from ._envelopes cimport room_in
from ._workers cimport Workers

cdef int NOTIFY, STREAM
cdef object RESULT, Call, copy_context, run_plain


cdef class Job:
    cdef public object kind, number, call, method, channel, finish
    cdef public object scope


cdef class Runner:
    cdef public Workers workers
    cdef public object repeats
    cdef object _connection, _methods, _around

    cpdef tuple prepare(self, int kind, deadline, body)
    cpdef bint runs_inline(self, int kind, method)
    cpdef tuple run_inline(self, int kind, call, method, channel)


cdef tuple _answer(int kind, result, layer_channel.LayerChannel channel)
