cpdef tuple parse_request(message)
cpdef tuple parse_answer(message)
cpdef tuple parse_invocation(body)
cpdef parse_value(body)
