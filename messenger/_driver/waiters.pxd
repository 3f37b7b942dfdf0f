from .._runtime.waiting cimport WaitQueue


cdef class Waiters:
    cdef public WaitQueue senders, receivers
    cdef public object callback
    cdef object _changed

    cpdef wake(self)
