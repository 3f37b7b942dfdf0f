from .primitives cimport Clock


cdef class Timer:
    cdef dict _deadlines
    cdef list _heap
    cdef object _order, _alarm
    cdef Clock _clock
    cdef double _wakes_at

    cpdef set(self, callback, deadline, failed)
    cdef _call_due(self, double now)
