cimport cython

from .primitives cimport Clock, Slot

cdef double _MAX_BLOCK, inf


cdef class CurrentTask:
    cdef dict _variables
    cdef object _runner
    cdef Slot _status, _cancelled, _parent, _scope, _deadline, _shield, _ctrl_c

    cpdef get(self)
    @cython.locals(deadline=double, own=double)
    cpdef double effective_deadline(self)
    cpdef bint may_be_cancelled(self)


cdef class RunQueue:
    cdef public object ignored
    cdef object _frame, _later, _batch, _step, _io
    cdef object _instruments, _idle_waiters, _next_deadline
    cdef CurrentTask _task
    cdef Clock _clock
    cdef bint _can_block

    cpdef bint has_io(self)
    @cython.locals(seconds=double)
    cpdef bint block(self)
    cpdef bint is_idle(self)
    @cython.locals(deadline=double)
    cdef double _time_to_spare(self)
    cpdef bint is_empty(self)
    cpdef bint has_none_but(self, task)
    cdef _read_batch(self, task)


cdef class Sleep:
    cdef object _task, _token


cdef class IdleTime:
    cdef public bint is_known
    cdef object _runner, _later, _idle_waiters, _next_deadline

    cpdef double end(self)


cpdef bint end_sleep(task, token)
