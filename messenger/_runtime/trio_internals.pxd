cimport cython

from .primitives cimport Slot


cdef class RunQueue:
    cdef object _frame, _later, _batch, _io

    cpdef bint has_io(self)
    cpdef bint is_empty(self)


cdef class CurrentTask:
    cdef dict _variables
    cdef object _runner
    cdef Slot _status, _cancelled, _parent, _scope, _deadline, _shield, _ctrl_c

    cpdef get(self)
    @cython.locals(deadline=double)
    cpdef double effective_deadline(self)
    cpdef bint may_be_cancelled(self)
