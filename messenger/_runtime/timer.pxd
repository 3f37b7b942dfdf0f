cdef class Timer:
    cdef dict _deadlines
    cdef list _heap
    cdef object _order, _scope
    cdef double _wakes_at

    cpdef set(self, callback, deadline, failed)
