cdef class Poller:
    cdef object _epoll, _pid
    cdef dict _readers

    cpdef pause(self, fd)
    cpdef resume(self, fd)
    cdef _call_ready(self)
