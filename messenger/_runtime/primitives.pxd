cimport cython


@cython.final
cdef class Clock:
    cdef object _function
    cdef double _offset

    cpdef double now(self)


@cython.final
cdef class Slot:
    cdef object _owner
    cdef Py_ssize_t _offset

    cpdef get(self, instance)
