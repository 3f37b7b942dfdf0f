cdef class Converter:
    cdef public object name, exact
    cdef object _form, _label

    cpdef dump(self, value)
    cpdef load(self, wire)
