cimport cython

from ..._bytes cimport allocate
from ..frames cimport blocks_of, cost_of
from .block cimport Block
from .reassembly cimport Reassembly

cdef object _OPEN
cdef Py_ssize_t OVERHEAD


cdef class Incoming:
    cdef public object number
    cdef public int kind
    cdef public Py_ssize_t size, missing, cost
    cdef public list sizes, views, ungranted
    cdef public tuple parts
    cdef public dict[Block, object] blocks


cdef class Inbound:
    cdef public object state, failure, inbox
    cdef public long long until_credit
    cdef public list sizes
    cdef public double linger_until
    cdef object _channel, _urgent, _fetching, _moving
    cdef Reassembly _reassembly
    cdef long long _window, _credit_due, _allowance, _credited, _wanted, _granted, _moved
    cdef bint _peer_pushes, _pulls
    cdef dict[Incoming, object] _unfinished
    cdef dict[Block, Incoming] _blocks
    cdef Incoming _borrower

    cdef long long _consumed(self)
    cpdef long long uncredited(self)
    cpdef bint has_more(self)
    cdef bint _admit(self, long long cost)
    cpdef on_message(self, bytes data, int kind)
    cpdef on_batch(self, batch, int kind)
    cpdef on_announce(self, number, int kind, list sizes, last_pushed)
    cpdef on_block(self, Block block)
    cpdef take(self, into)
    cdef _unwrap(self, Incoming incoming)
    cdef _set_credit_due(self, long long consumed)
    cpdef give_credit(self)
    cdef _ask_for(self, Incoming incoming, into)
    cdef _linger(self, double until)
    cdef _fetch(self, Incoming incoming, into)
    @cython.locals(incoming=Incoming, block=Block)
    cdef _grant(self)
    cdef _drop(self, Incoming incoming)
    cdef bint _move(self, Incoming incoming)
