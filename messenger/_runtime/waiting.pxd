cdef class WaitQueue:
    cdef public object first
    cdef public object interrupt
    cdef object _others
    cdef bint _first_sleeps

    cpdef join(self)
    cpdef add(self, task)
    cpdef leave(self, task)
    cdef _set_sleeping(self, task, bint sleeps)
    cpdef wake(self)
