cimport cython

from .block cimport Block


cdef class _Borrower:
    cdef public long long load, passed_over
    cdef public double rate, trial_at, started
    cdef public bint is_on_trial
    cdef double _bytes, _seconds

    cpdef double delay(self, Py_ssize_t size, double now)
    cpdef on_filled(self, Py_ssize_t size, double now)


cdef class Lender:
    cdef dict[object, Block] _lent
    cdef dict[object, _Borrower] _rails
    cdef object _events
    cdef long long _count
    cdef double _now

    cpdef Py_ssize_t count_rails(self)
    @cython.locals(rail=_Borrower)
    cpdef want(self, Block block, pieces, with_gaps)
    @cython.locals(rail=_Borrower)
    cdef _choose(self, Py_ssize_t size)
    @cython.locals(rail=_Borrower)
    cpdef Block on_lent(self, number, bytes targets, double now)
    cpdef end(self, Block block)
    @cython.locals(rail=_Borrower)
    cpdef Block on_returned(self, number, double now)
