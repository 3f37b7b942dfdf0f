cimport cython

from ..._bytes cimport batch_frame, frame_head
from ..frames cimport blocks_of, cost_of
from .rail cimport Rail, Retransmittable

cdef object _OPEN
cdef Py_ssize_t BATCH, MAX_INLINE, MAX_PARTS, OVERHEAD, OWN_WINDOW, _WORTH_COPYING
cdef long long PUSHED


cdef class PushPolicy:
    cdef public long long always, unless_pulled, whole

    cpdef choose(self, list[Rail] rails)
    cpdef bint allows(self, Py_ssize_t size, bint pulled)


cdef class Segment(Retransmittable):
    cdef public long long number, last_pushed, cost, unit
    cdef public list body, receipts

    cpdef add(self, part)


cdef class Outgoing:
    cdef public object number, kind, tag
    cdef public list parts, sizes, ungranted
    cdef public bint oversize, pushed
    cdef public Py_ssize_t open_grants

    cpdef tuple announcement(self)


cdef class Grant:
    cdef public long long number, announced, source
    cdef public Outgoing outgoing
    cdef public dict loans
    cdef public object view
    cdef public Py_ssize_t size, cut


cdef class Chunk(Retransmittable):
    cdef public Grant grant
    cdef public Py_ssize_t offset


cdef class _Queued:
    cdef public Py_ssize_t parts, size
    cdef public long long unit, framed


cdef class SharedWindow:
    cdef public long long free


cdef class Outbound:
    cdef public SharedWindow shared
    cdef public object channel, rank, state, stop_reason, uncut
    cdef public long long credit, delivered
    cdef public bint gives_way, pulled, scheduled, chunks_scheduled, watched
    cdef public dict[object, Outgoing] _outgoing
    cdef dict[object, Grant] _grants
    cdef object _urgent, _events, _frames, _parts
    cdef list[bytes] _batch
    cdef int _batch_kind
    cdef long long _window, _max_inline, _max_size, _consumed, _wanted
    cdef long long _batch_cost, _framed, _framed_size, _taken, _final_acknowledged

    cpdef long long unread(self)
    cpdef long long unsent_size(self)
    cpdef bint is_open(self)
    @cython.locals(first=_Queued)
    cpdef bint has_frames(self)
    @cython.locals(size=Py_ssize_t)
    cpdef bint commit(self, message, int kind, tag, PushPolicy push)
    @cython.locals(size=Py_ssize_t)
    cdef bint _announce(self, list parts, int kind, tag, PushPolicy push)
    cdef long long _lacking(self, long long cost)
    cdef _spend(self, long long cost)
    cpdef share_window(self, SharedWindow shared)
    cdef bint _goes_whole(self, Py_ssize_t size, PushPolicy push)
    cpdef bint has_room(self, size)
    @cython.locals(size=Py_ssize_t)
    cdef _queue(self, list parts, int count, long long unit)
    cdef _close_batch(self)
    cdef list _frame_batch(self)
    @cython.locals(first=_Queued)
    cpdef Py_ssize_t next_size(self)
    @cython.locals(grant=Grant, first=_Queued)
    cpdef Py_ssize_t backlog(self)
    cpdef bint needs_own_segment(self)
    @cython.locals(first=_Queued)
    cpdef take_frames(self, Segment segment, PushPolicy push)
    cdef _push(self, Outgoing outgoing, Segment segment)
    cpdef on_credit(self, long long consumed)
    cdef _open_grant(self, number, Outgoing outgoing, list loans, announced)
    cpdef on_done(self, number)
    cdef _close_grant(self, Grant grant)
    cdef _release_if_idle(self, Outgoing outgoing)
