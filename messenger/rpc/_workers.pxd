cimport cython
cimport messenger._api.layer_channel as layer_channel
cimport messenger._runtime.trio_internals as trio_internals

from ._jobs cimport Job, JobQueue
from ._runner cimport Runner

cdef double inf


cdef class Workers:
    cdef object _nursery, _ready
    cdef Runner _runner
    cdef trio_internals.CurrentTask _task
    cdef tuple _variables
    cdef dict _idle, _late
    cdef Py_ssize_t _coming
    cdef bint _is_yielding, _has_yielded

    cdef _wake_worker(self)
    @cython.locals(queue=JobQueue, job=Job)
    cdef Job _take(self)
    cdef _run_inline(self, Job job)
    cdef _hand_over(self, JobQueue queue, bint is_first)
    cdef bint _poll(self, layer_channel.LayerChannel channel)
    cdef bint _is_clean(self, context)


cdef Job _take_from(JobQueue queue, bint has_spare_time)
cdef _finish(Job job, tuple answer)
