cimport cython
cimport messenger._runtime.meters as meters_module
cimport messenger._runtime.primitives as primitives
cimport messenger._runtime.trio_internals as trio_internals

from ..protocols.rpc cimport parse_value
from ._calls cimport CallTable
from ._waiting cimport PendingCall

cdef int NOTIFY, RESULT, MAX_REPEATS
cdef object Sleep, TypedMethod
cdef double inf


cdef class Router:
    cdef public meters_module.MeterTable meters
    cdef public primitives.Clock clock
    cdef public trio_internals.CurrentTask task
    cdef public list tables
    cdef public object wait
    cdef Py_ssize_t _turn

    @cython.locals(best=CallTable, table=CallTable, fewest=Py_ssize_t, count=Py_ssize_t, index=Py_ssize_t)
    cpdef CallTable pick(self, int kind)


cdef class OutgoingCall:
    cdef public Router router
    cdef public CallTable table
    cdef public PendingCall pending
    cdef public object name, typed, body
    cdef public double deadline
    cdef public int kind, repeats
    cdef tuple _invocation
    cdef double _began

    @cython.locals(pending=PendingCall)
    cpdef try_submit(self)
    cpdef PendingCall submit(self, CallTable table, double now)
    cpdef encode(self, Py_ssize_t max_whole)
    cpdef drop_body(self)
    cpdef int repeats_left(self)
    cpdef end_attempt(self)
    cpdef try_finish(self, bint has_slept)
    cpdef load(self, value)
    cpdef end(self, error)
