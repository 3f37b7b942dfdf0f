cdef double inf, _WEIGHT, _RISE, _FALL, _LINGER


cdef class Throttle:
    cdef public Py_ssize_t running
    cdef public double limit
    cdef double _load, _seconds, _least_seconds, _began, _ends, _span
    cdef Py_ssize_t _failures
    cdef dict _waiting

    cpdef bint has_room(self, on_room, double now)
    cpdef leave(self)
    cpdef on_success(self, Py_ssize_t load, double seconds, double span)
    cpdef on_miss(self, Py_ssize_t load, double started, double span, double now)
    cpdef on_late_answer(self, double now)
    cdef _begin(self, Py_ssize_t load, double span, double now)
