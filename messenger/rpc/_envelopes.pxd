cimport messenger._api.layer_channel as layer_channel

cdef Py_ssize_t _HEAD_SIZE


cdef class EnvelopeQueue:
    cdef public object backlog
    cdef layer_channel.LayerChannel _channel
    cdef object _nursery
    cdef bint _draining

    cpdef put(self, envelope, bint more=*)
    cpdef put_if_open(self, envelope, bint more=*)


cpdef Py_ssize_t room_in(layer_channel.LayerChannel channel)
