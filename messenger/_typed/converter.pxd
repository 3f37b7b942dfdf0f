cdef class Converter:
    cdef public object name, exact, is_record
    cdef object _form, _label

    cpdef dump(self, value)
    cpdef load(self, wire)
