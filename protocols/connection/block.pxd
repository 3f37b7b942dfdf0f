cdef Py_ssize_t UNIT
cdef list _MASKS


cdef class Block:
    cdef public object number, channel, message, view, missing, grant, loan, rail
    cdef public Py_ssize_t size
    cdef public bint fresh, was_written
    cdef public dict readers
    cdef public bytes targets

    cpdef bint is_lent(self)
    cpdef units(self, Py_ssize_t unit, Py_ssize_t size)
    cpdef fill(self, unit, body, units)
    cpdef divert_readers(self, units=*)
