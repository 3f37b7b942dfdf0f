cdef double _MIN_MARGIN, _MAX_MARGIN, _RISE, _FALL


cdef class Duration:
    cdef double _mean, _deviation, _margin

    cpdef add(self, double seconds, bint is_whole)
    cpdef on_late_answer(self)
    cpdef bint is_late(self, double began, double deadline, double now)
