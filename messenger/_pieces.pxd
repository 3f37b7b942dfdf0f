cimport cython
from libc.stdint cimport int64_t


cdef struct Entry:
    int64_t offset, end


@cython.final
cdef class Pieces:
    cdef readonly object memory
    cdef bytes _table
    cdef Py_ssize_t _start, _size

    cdef Py_ssize_t _find(self, Py_ssize_t position) noexcept
    cdef _copy(self, char *flat, bint scatter)
    cpdef Pieces cut(self, Py_ssize_t start, Py_ssize_t end)
    cpdef Py_ssize_t count(self)
    cpdef Py_ssize_t size_of_first(self, Py_ssize_t count)
    cpdef size_t address(self) except? 0
    cpdef bytes gather(self)
    cpdef bytes pack(self, bint addresses=*)


cpdef Pieces all_of(memory)
cpdef size_t address_of(memory) except? 0
