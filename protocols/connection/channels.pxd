from ..._bytes cimport FrameCursor
from .block cimport Block
from .inbound cimport Inbound
from .outbound cimport Outbound
from .reassembly cimport Reassembly
from .scheduler cimport Scheduler

cdef Py_ssize_t BATCH, MAX_INLINE, OPEN, _MAX_URGENT


cdef class ChannelCore:
    cdef public object number, ready
    cdef public Outbound outbound
    cdef public Inbound inbound
    cdef public bint awaited


cdef class ChannelTable:
    cdef public object sizes, transfers, shared_window
    cdef public dict[object, ChannelCore] active, held
    cdef public dict[Inbound, object] lingering
    cdef public Py_ssize_t backlog
    cdef object _limits, _events, _next_ours, _next_theirs
    cdef Scheduler _scheduler
    cdef Reassembly _reassembly
    cdef dict[object, ChannelCore] _unread
    cdef Py_ssize_t _ours
    cdef bint _accepting

    cpdef close(self, ChannelCore channel, failure=*)
    cpdef on_change(self, ChannelCore channel)
    cdef _leave_shared_window(self, ChannelCore channel)
    cpdef on_chunk(self, rail, grant, unit, size, body)
    cpdef on_block(self, Block block)
    cpdef on_segment(self, Py_ssize_t unit, segment)
    cdef _on_payload(self, number, int kind, bytes payload)
    cdef _on_frame(self, ChannelCore channel, int kind, fields, last_pushed)
    cdef _last_pushed(self, announcement)
    cdef _land_early(self, last_pushed)
