cimport cython

from .outbound cimport Chunk, Grant, Outbound, PushPolicy, Segment

cdef Py_ssize_t HOLDING_COST, MAX_INLINE, SEND_AHEAD, _FRAMES_PER_CHUNK, _MAX_LEAD, _MAX_PIECES
cdef object heappop, heappush


cdef class Scheduler:
    cdef public object urgent, first_rank
    cdef public list with_frames, with_chunks
    cdef list _paused
    cdef long long _turn, _overtaken, _others, _lead, _last_pushed

    cpdef add(self, Outbound outbound)
    cdef _add_frames(self, Outbound outbound)
    cdef bint _others_wait(self)
    @cython.locals(lead=cython.longlong)
    cdef _end_turn(self, Outbound outbound, Py_ssize_t size)
    cpdef on_stop(self, Outbound outbound)
    cpdef bint chunk_is_next(self)
    @cython.locals(outbound=Outbound)
    cpdef Py_ssize_t next_size(self)
    @cython.locals(outbound=Outbound)
    cpdef Py_ssize_t backlog(self, bint of_chunks)
    @cython.locals(outbound=Outbound)
    cpdef Segment take_segment(self, long long number, bint urgent_only, PushPolicy push)
    @cython.locals(outbound=Outbound)
    cpdef next_grants(self)
    cpdef bint may_be_overtaken(self)
    @cython.locals(outbound=Outbound, grant=Grant)
    cpdef Chunk take_chunk(self, Py_ssize_t index, Py_ssize_t size)


cdef class SentSegments:
    cdef public long long numbered, acknowledged
    cdef object _waiting
    cdef long long _ahead

    cpdef bint has_room(self)
    cpdef add(self, Segment segment)
    @cython.locals(segment=Segment)
    cpdef charge(self, long long number, Py_ssize_t size)
    @cython.locals(segment=Segment)
    cpdef Segment acknowledge_next(self)
