cdef class Sequencer:
    cdef public long long delivered, held
    cdef dict _early

    cpdef bint admit(self, long long number, Py_ssize_t unit, body)
    cpdef advance(self)
