cdef Py_ssize_t _ANSWER_SIZE, _REQUEST_SIZE
cdef object _unpack_answer, _unpack_request

cpdef tuple parse_request(message)
cpdef tuple parse_answer(message)
cpdef tuple parse_invocation(body)
cpdef parse_value(body)
