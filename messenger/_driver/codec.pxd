from .._bytes cimport ValueLimits


cdef class Codec:
    cdef public object max_parts
    cdef object _max_size, _features, _packer
    cdef tuple _limits
    cdef ValueLimits _budget
    cdef Py_ssize_t _harmless

    cpdef tuple encode(self, message)
    cdef bytes _packed(self, message)
    cpdef decode(self, parts)
