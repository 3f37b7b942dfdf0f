cimport cython
cimport messenger._api.layer_channel as layer_channel
cimport messenger._runtime.trio_internals as trio_internals

from ._jobs cimport Job, JobQueue
from ._runner cimport Runner

cdef double inf


cdef class Worker:
    cdef public object task
    cdef public layer_channel.LayerChannel channel
    cdef object _scope
    cdef double _deadline

    cpdef set_deadline(self, double deadline)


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
    @cython.locals(job=Job, channel=layer_channel.LayerChannel, is_due=bint, may_go_on=bint)
    cdef Job _run_inline_jobs(self, Worker worker)
    cdef _run_inline(self, Job job)
    cdef _hand_over(self, JobQueue queue, bint is_first)
    cdef bint _is_clean(self, context)


cdef Job _take_from(JobQueue queue, bint has_spare_time)
cdef _finish(Job job, tuple answer)
