from ..._bytes cimport Header, allocate, cut
from ..records cimport Seal

cdef int CHUNK, MAX_BODY


cdef class RecordReader:
    cdef public Header header
    cdef public object room
    cdef Seal _seal
    cdef object _place, _scratch, _target, _own
    cdef bytes _spill
    cdef Py_ssize_t _start, _end, _filled

    cpdef feed(self, Py_ssize_t count)
    cpdef next_body(self)
    cpdef divert(self, target)
    cdef _read_into(self, target, Py_ssize_t size, so_far)
    cdef _finish_body(self)
    cdef _decode(self, body)
