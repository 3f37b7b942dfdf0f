cimport messenger._api.layer_channel as layer_channel

from ..protocols.rpc cimport parse_request
from ._envelopes cimport EnvelopeQueue
from ._runner cimport Job, Runner

cdef int CALL, CANCEL, NOTIFY, _MAX_OPEN
cdef object _pack_answer
cdef double inf


cdef class SharedServer:
    cdef layer_channel.LayerChannel _channel
    cdef Runner _runner
    cdef EnvelopeQueue _envelopes
    cdef dict _held, _open
    cdef set _cancelled
    cdef bint _ended

    cdef _on_request(self, message)
    cdef _begin(self, int kind, number, double seconds, body)
    cdef _answer(self, number, tuple answer)
