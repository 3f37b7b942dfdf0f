from .._bytes cimport ValueLimits

cdef object _pack_into, _unpack_plain, PACKED
cdef int _PLAIN, MAX_INLINE


cdef class Codec:
    cdef public object max_parts, peer
    cdef object _max_size, _features, _packer, _on_share
    cdef bytearray _buffer
    cdef tuple _limits
    cdef ValueLimits _budget, _plain

    cpdef tuple encode(self, message)
    cdef bytes _packed_plain(self, message)
    cdef bytes _packed(self, message)
    cpdef decode(self, parts)
