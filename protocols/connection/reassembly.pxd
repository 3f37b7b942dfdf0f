cdef Py_ssize_t UNIT
cdef list _MASKS


cdef class Block:
    cdef public object number, channel, message, view, missing
    cdef public Py_ssize_t size
    cdef public bint fresh, wants_loan, on_loan
    cdef public dict readers
    cdef public bytearray grant
    cdef public set lent_to

    cpdef units(self, Py_ssize_t unit, Py_ssize_t size)
    cpdef fill(self, unit, body, units)
    cpdef divert_readers(self, units=*)


cdef class Reassembly:
    cdef public tuple writable
    cdef public long long held
    cdef public dict[object, Block] _blocks
    cdef dict _early
    cdef object _urgent, _events, _granted, _pushed

    cpdef Block open_pushed(self, number, channel, message, view)
    cpdef list take_early(self, last)
    cpdef end_loan(self, Block block)
    cdef Block _wanting(self, number, Py_ssize_t unit, Py_ssize_t size)
    cpdef Block land(self, rail, number, Py_ssize_t unit, Py_ssize_t size, body)
