cimport cython

cdef object UNSET, _new, _set


cdef class RecordField:
    cdef public object name, key, form, exact
    cdef public bint is_required


@cython.locals(field=RecordField)
cpdef dict dump_fields(list fields, value)

@cython.locals(field=RecordField)
cpdef dict load_fields(list fields, dict wire)

cpdef instantiate(cls, dict values, bint guards_attributes)
