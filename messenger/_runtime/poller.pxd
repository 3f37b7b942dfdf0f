cdef class Poller:
    cdef object _epoll, _pid
    cdef dict _readers

    cdef _call_ready(self)
