cimport messenger._api.layer_channel as layer_channel

cdef Py_ssize_t _HEAD_SIZE


cdef class EnvelopeQueue:
    cdef public object backlog
    cdef public long long sent
    cdef layer_channel.LayerChannel _channel

    cpdef bint try_put(self, envelope, bint more)
    cpdef put(self, envelope, bint more=*)
    cpdef drain(self)


cpdef Py_ssize_t room_in(layer_channel.LayerChannel channel)
