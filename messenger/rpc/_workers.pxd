cdef class Workers:
    cdef public object queue
    cdef object _nursery, _run, _stopped, _context, _task, _unstarted
    cdef tuple _variables
    cdef dict _idle
    cdef Py_ssize_t _coming, _most_idle

    cpdef submit(self, job)
    cdef _wake_worker(self)
    cdef bint _is_clean(self, context)
