cimport cython
cimport messenger._runtime.primitives as primitives
cimport messenger._runtime.trio_internals as trio_internals

cdef double inf
cdef int _MAX_ROUNDS


cdef class EventQueue:
    cdef public primitives.Clock clock
    cdef trio_internals.IdleTime _idle
    cdef trio_internals.RunQueue _run_queue
    cdef object _mock_clock, _ready, _task, _scope
    cdef list _heap
    cdef Py_ssize_t _count

    cpdef call_at(self, when, callback)
    cpdef call_soon(self, callback)
    cdef double _next(self)
    @cython.locals(due=double, now=double, end=double)
    cdef bint _skip_ahead(self, bint may_have_io)
    cdef _call_while_alone(self)
    cdef _call_due(self)
