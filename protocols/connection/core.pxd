cimport cython

from ..._bytes cimport Header
from .channels cimport ChannelCore, ChannelTable
from .outbound cimport Chunk, Grant, Outbound, PushPolicy, Segment
from .rail cimport Rail, Retransmittable
from .reassembly cimport Reassembly
from .scheduler cimport Scheduler, SentSegments
from .sequence cimport Sequencer
from .striping cimport Striper

cdef int ACK, CHUNK, PLACED, SEGMENT
cdef Py_ssize_t ACK_EVERY, MAX_HELD, UNIT, _LOOK_AHEAD, _SEGMENT_SLACK


cdef class _Control(Retransmittable):
    cdef public long long number
    cdef public bytes body


cdef class ConnectionCore:
    cdef public object state, reason, max_inline
    cdef public bint was_usable, has_urgent
    cdef public double deadline
    cdef public dict[object, ChannelCore] _held
    cdef public dict[object, Rail] _rails
    cdef public Striper _striper
    cdef public Reassembly _reassembly
    cdef public Sequencer _segments_in, _controls_in
    cdef Header _next_header
    cdef PushPolicy _push
    cdef SentSegments _sent
    cdef Scheduler _scheduler
    cdef public ChannelTable _channels
    cdef dict[Rail, object] _signals
    cdef list _last_records
    cdef object _timeouts, _scratch, _features, _unserved_since, _last_loss
    cdef object _events, _urgent, _resend, _controls, _padding, _traffic
    cdef long long _sources, _controls_numbered, _dropped_bytes
    cdef double _heartbeat, _peer_heartbeat, _tick_interval, _next_report, _pinged_at
    cdef bint _dialler, _peer_is_known, _busy

    cpdef bint try_send(self, channel, message, int kind, tag)
    cpdef try_receive(self, channel, into)
    cpdef Py_ssize_t unread(self, channel)
    cpdef bint has_room(self, channel, size)
    cpdef long long unsent_size(self, channel)
    cpdef bint has_carriers(self)
    cpdef bint is_sending(self, channel)
    cpdef bint is_receiving(self, channel)
    cpdef watch_input(self, channel)
    cdef _status(self, Rail rail)
    cdef _drop(self, Rail rail, reason, double now)
    cdef _stall(self, Rail rail, double now)

    cpdef next_event(self)
    cpdef bint has_events(self)
    cpdef long long count_segments(self)
    cpdef bint is_idle(self)
    cpdef tuple next_record(self, double now)
    @cython.locals(segment=Segment)
    cdef tuple _next_scheduled(self, double now)
    @cython.locals(grant=Grant, rail=Rail, size=Py_ssize_t, left=Py_ssize_t, backlog=Py_ssize_t)
    cdef tuple _next_chunk(self, double now)
    cdef Rail _rail_for_segment(self, double now)
    cdef tuple _chunk_record(self, Rail rail, Chunk chunk, double now)
    cdef _write_for(self, Rail rail, Chunk chunk)
    cdef tuple _record(
        self, Rail rail, int kind, long long number, list body, item, double now, Py_ssize_t unit=*
    )
    cdef Header _header(
        self, Rail rail, int kind, long long number, Py_ssize_t unit, Py_ssize_t size
    )

    cpdef receive_buffer(self, number)
    cpdef receive_data(self, number, Py_ssize_t count, double now)
    @cython.locals(size=Py_ssize_t)
    cdef _on_record(self, Rail rail, Header header, body, double now)
    @cython.locals(outbound=Outbound)
    cdef _on_acknowledged(self, Segment segment)

    cdef _tick_soon(self, double now)
    cdef _check(self, Rail rail, double now, bint unreachable)
