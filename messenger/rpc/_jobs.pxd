cimport cython
cimport messenger._api.layer_channel as layer_channel
cimport messenger._runtime.meters as meters
cimport messenger._runtime.primitives as primitives

from ._duration cimport Duration
from ._memory cimport MemoryAccount

cdef int CALL, NOTIFY, STREAM, _PLACE, _STREAM_PLACE, _ARGUMENTS, _RESULTS, _SPARE_TIME
cdef double _SKEW


cdef class ServedMethod:
    cdef public object name, method
    cdef public meters.MethodMeter meter
    cdef public Duration duration
    cdef public bint is_inline, is_bulky


cdef class Job:
    cdef public object number, body, on_answer, scope, error
    cdef public JobQueue queue
    cdef public ServedMethod served
    cdef public layer_channel.LayerChannel channel
    cdef public double arrived, started, deadline
    cdef public long long size, order
    cdef public int kind, needs
    cdef public bint is_inline, has_started, is_cancelled

    cpdef answer(self, tuple answer)


cdef class JobQueue:
    cdef public object connection
    cdef public MemoryAccount results
    cdef public Py_ssize_t count, notifications, late
    cdef public bint is_listed
    cdef MemoryAccount _arguments
    cdef primitives.Clock _clock
    cdef dict _waiting
    cdef dict[Job, object] _running
    cdef object _on_ready, _emptied
    cdef long long _places, _stream_places, _added

    @cython.locals(needs=int)
    cpdef add(self, Job job, double now, double seconds)
    cdef _join(self, Job job, int needs)
    cdef _leave(self, Job job)
    cdef _count(self, Job job, int change)
    cdef _wake(self)
    @cython.locals(job=Job, needs=int)
    cpdef Job take(self, bint has_spare_time)
    @cython.locals(job=Job, oldest=Job, lacking=int, is_due=bint)
    cdef Job _oldest(self, bint has_spare_time, double now)
    cdef int _available(self, bint has_spare_time)
    cdef _start(self, Job job, double now)
    cpdef cancel(self, Job job)
    cpdef finish(self, Job job, tuple answer)
    cdef _end(self, Job job)
