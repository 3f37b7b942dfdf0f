cimport cython

from .rail cimport Rail

cdef Py_ssize_t UNIT, _FIRST_CHUNK
cdef double _NEAR, _NEVER, _SCHEDULING_DELAY, _WORTH_WAITING


cdef class Striper:
    cdef public list[Rail] carriers
    cdef public long long chunk_size
    cdef public bint is_waiting
    cdef long long _padded

    cpdef Rail for_segment(self, Py_ssize_t size, Py_ssize_t slack, Py_ssize_t backlog, double now)
    @cython.locals(largest=Py_ssize_t)
    cpdef Rail for_chunk(self, Py_ssize_t size, Py_ssize_t slack, Py_ssize_t backlog, double now)
    cpdef list writers(self, dict loans)
    cpdef Rail for_write(self, list writers, double now)
    @cython.locals(soonest=double, total=double, fastest=double)
    cdef double _horizon(self, Rail rail, Py_ssize_t size, Py_ssize_t backlog, double now)


cdef Rail _quickest_free(list[Rail] rails, Py_ssize_t size, Py_ssize_t slack, double now)
