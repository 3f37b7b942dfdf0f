cdef class MemoryLimit:
    cdef public long long free
    cdef public dict waiting


cdef class MemoryAccount:
    cdef public object on_room
    cdef MemoryLimit _limit
    cdef long long _held

    cpdef bint has_room(self)
    cpdef charge(self, long long size)
    cpdef refund(self, long long size)
