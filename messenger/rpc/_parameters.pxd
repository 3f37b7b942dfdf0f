cimport cython

from .._typed.converter cimport Converter


cdef class ParameterTable:
    cdef public dict converters
    cdef object _method
    cdef Converter _more_args, _more_kwargs
    cdef list _fixed, _positional, _required
    cdef dict _places
    cdef Py_ssize_t _least, _most, _all

    cdef Converter _named(self, name)
    @cython.locals(place=Py_ssize_t)
    cdef tuple _complete(self, list args, wires)
    cdef list _bind(self, Py_ssize_t count, kwargs, error)
