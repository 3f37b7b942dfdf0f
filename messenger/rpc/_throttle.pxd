cdef double inf, _TARGET, _RISE, _FALL, _TRIAL_CALLS, _TRIAL_SPANS, _LINGER, _FIRST_PAUSE


cdef class Throttle:
    cdef public Py_ssize_t running
    cdef public double limit
    cdef double _load, _seconds, _peak, _least_seconds
    cdef double _began, _judged, _ends, _span, _pause, _paused_until
    cdef Py_ssize_t _tried, _missed
    cdef dict _waiting

    cpdef bint has_room(self, on_room, double now)
    cpdef leave(self)
    cpdef on_success(self, Py_ssize_t load, double started, double span, double now)
    cpdef on_miss(self, Py_ssize_t load, double started, double span, double now)
    cpdef on_late_answer(self, double now)
    cdef _judge(self, double now)
    cdef _begin(self, Py_ssize_t load, double span, double now)
