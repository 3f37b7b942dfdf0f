from .._bytes cimport frame_head


cpdef bytes pack(value)
cpdef unpack(payload)
cpdef Py_ssize_t cost_of(Py_ssize_t size, Py_ssize_t window)
cpdef list blocks_of(list sizes)
