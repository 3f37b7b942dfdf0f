"""What every call needs, at a fraction of its price in Python. primitives.pyi describes it."""

cimport cython
from cpython.object cimport PyObject, PyObject_TypeCheck, PyTypeObject
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec

from time import perf_counter
from types import MemberDescriptorType


cdef extern from "<structmember.h>":
    enum: T_OBJECT_EX
    ctypedef struct PyMemberDef:
        int type
        Py_ssize_t offset
    ctypedef struct PyMemberDescrObject:
        PyMemberDef *d_member


@cython.final
cdef class Clock:
    def __cinit__(self, function, double offset=0):
        self._function, self._offset = None if function is perf_counter else function, offset

    cpdef double now(self):
        cdef timespec time
        if self._function is not None:
            return self._offset + <double>self._function()
        clock_gettime(CLOCK_MONOTONIC, &time)  # which is perf_counter's, on Linux
        return self._offset + (time.tv_sec + time.tv_nsec / 1e9)


@cython.final
cdef class Slot:
    def __cinit__(self, owner, str name not None):
        descriptor = getattr(owner, name)
        if type(descriptor) is not MemberDescriptorType or descriptor.__objclass__ is not owner:
            raise AttributeError(f"{name} is not a slot of {owner.__name__}")
        cdef PyMemberDef *member = (<PyMemberDescrObject *>descriptor).d_member
        if member.type != T_OBJECT_EX:
            raise AttributeError(f"{name} does not hold an object")
        self._owner, self._offset = owner, member.offset

    cpdef get(self, instance):
        cdef PyObject **place = <PyObject **>(<char *><PyObject *>instance + self._offset)
        if not PyObject_TypeCheck(instance, <PyTypeObject *>self._owner) or place[0] == NULL:
            raise AttributeError("it has no such slot")
        return <object>place[0]
