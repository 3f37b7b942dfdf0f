from .trio_internals cimport Sleep, end_sleep


cdef class WaitQueue:
    cdef public object first
    cdef object _others

    cpdef join(self)
    cpdef add(self, task)
    cpdef leave(self, task)
    cpdef sleep(self, task)
    cpdef wake(self)
