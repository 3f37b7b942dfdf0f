cdef Py_ssize_t _ANSWER_SIZE, _REQUEST_SIZE
cdef int _SHORT_ARRAY, _SHORT_TEXT, _TEXT
cdef object _unpack_answer, _unpack_request

cpdef tuple parse_request(message)
cpdef tuple parse_answer(message)
cpdef tuple parse_invocation(body)
cpdef peek_method(bytes body)
cpdef parse_value(body)
