cimport cython
cimport messenger._api.layer_channel as layer_channel
cimport messenger._runtime.meters as meters
cimport messenger._runtime.primitives as primitives

from ._duration cimport Duration
from ._memory cimport MemoryAccount
from ._throttle cimport Throttle

cdef int CALL, NOTIFY, STREAM, _PLACE, _STREAM_PLACE, _ARGUMENTS, _RESULTS, _SPARE_TIME, _TURN
cdef double inf, _SKEW


cdef class ServedMethod:
    cdef public object name, method, function, typed
    cdef public meters.MethodMeter meter
    cdef public Duration duration
    cdef public Throttle throttle
    cdef public long long result_size
    cdef public int number
    cdef public bint is_inline, needs_stream


cdef class Job:
    cdef public object number, body, on_answer, scope, error
    cdef public JobQueue queue
    cdef public Job ahead, behind
    cdef public Throttle throttle
    cdef public ServedMethod served
    cdef public layer_channel.LayerChannel channel
    cdef public double arrived, started, deadline
    cdef public long long size, reserved, load, order
    cdef public int kind, needs
    cdef public bint is_inline, has_started, is_cancelled

    cpdef bint is_late(self)
    cpdef answer(self, tuple answer)


cdef class JobList:
    cdef public int needs
    cdef public Job first
    cdef Job _last

    cpdef append(self, Job job)
    cpdef remove(self, Job job)


cdef class JobQueue:
    cdef public object connection
    cdef public MemoryAccount results
    cdef public Py_ssize_t count, notifications, late
    cdef public bint is_listed
    cdef MemoryAccount _arguments
    cdef primitives.Clock _clock
    cdef list _waiting
    cdef dict[Job, object] _running
    cdef object _on_ready, _on_room, _emptied
    cdef long long _places, _stream_places, _added

    @cython.locals(needs=int)
    cpdef add(self, Job job, double now, double seconds)
    @cython.locals(jobs=JobList)
    cdef JobList _list_for(self, int needs)
    cdef _join(self, Job job, int needs)
    cdef _leave(self, Job job)
    cdef _count(self, Job job, int change)
    cpdef _wake(self)
    @cython.locals(job=Job, former=int)
    cpdef Job take(self, bint has_spare_time)
    @cython.locals(jobs=JobList, job=Job, oldest=Job, is_due=bint)
    cdef Job _oldest(self, bint has_spare_time, double now)
    cdef bint _can_start(self, Job job, bint has_spare_time, double now)
    cdef _start(self, Job job, double now)
    cpdef cancel(self, Job job)
    cpdef finish(self, Job job, tuple answer)
    cdef _end(self, Job job)


@cython.locals(served=ServedMethod, needs=int)
cdef int _present_needs(Job job, double now)
cdef _leave_throttle(Job job, bint is_overdue, double now)
