cimport cython


cdef class MethodMeter:
    cdef public dict errors
    cdef public list buckets
    cdef public double seconds

    @cython.locals(index=Py_ssize_t, bound=double)
    cpdef record(self, double seconds, error)


cdef class MeterTable:
    cdef public dict meters

    cpdef MethodMeter find(self, method)
