cdef class RegionCache:
    cdef public set sends
    cdef object _regions

    cpdef get(self, rail, memory, start)


cdef class _ZeroCopySend:
    cdef public object memory, view, released
    cdef public RegionCache cache


cdef class RegionTable:
    cdef dict _loans, _sources
    cdef dict[object, _ZeroCopySend] _sends
    cdef object _tags

    cpdef list lend(self, wanted, rails)
    cpdef end_loan(self, block)
    cpdef source(self, write, tag, rail)
    cpdef release_source(self, source)
    cpdef end_send(self, tag)
