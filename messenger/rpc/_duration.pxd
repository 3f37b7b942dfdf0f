cdef double _MARGIN


cdef class Duration:
    cdef double _mean, _deviation

    cpdef add(self, double seconds, bint is_whole)
    cpdef bint is_late(self, double began, double deadline, double now)
