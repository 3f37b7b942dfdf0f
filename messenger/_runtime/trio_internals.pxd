cimport cython

from .primitives cimport Slot


cdef class CurrentTask:
    cdef dict _variables
    cdef object _runner
    cdef Slot _status, _cancelled, _parent, _scope, _deadline, _shield, _ctrl_c

    cpdef get(self)
    @cython.locals(deadline=double, own=double)
    cpdef double effective_deadline(self)
    cpdef bint may_be_cancelled(self)


cdef class RunQueue:
    cdef object _frame, _later, _batch, _step, _io
    cdef CurrentTask _task

    cpdef bint has_io(self)
    cpdef bint is_empty(self)
    cdef _read_batch(self, task)


cdef class Sleep:
    cdef object _task, _token


cpdef bint end_sleep(task, token)
