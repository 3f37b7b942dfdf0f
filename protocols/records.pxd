from .._bytes cimport Header, allocate, cut, nonce_of

cdef Py_ssize_t _LARGE, _TAG_SIZE


cdef class Encryption:
    cdef object _key, _aead, _nonce, _plain, _stream
    cdef bytes _tag
    cdef public Py_ssize_t left

    cpdef Py_ssize_t fill(self, target)


cdef class Cipher:
    cdef object _key, _aead
    cdef long long _count, _used, _rekey_after

    cpdef encrypt(self, plain, associated=*)
    cpdef decrypt(self, sealed, associated=*)
    cpdef decrypt_into(self, sealed, plain)
    cdef _advance(self, Py_ssize_t size)


cdef class Seal:
    cdef public Py_ssize_t head_size, tag_size

    cpdef list encode(self, Header header, list body)
    cpdef decode_head(self, Header header, data, Py_ssize_t start)
    cpdef decode_body(self, Header header, body)
    cpdef decode_into(self, body, target)


cdef class ChecksumSeal(Seal):
    cpdef list encode(self, Header header, list body)
    cpdef decode_head(self, Header header, data, Py_ssize_t start)
    cpdef decode_body(self, Header header, body)


cdef class CipherSeal(Seal):
    cdef Cipher _sending, _receiving

    cpdef list encode(self, Header header, list body)
    cpdef decode_head(self, Header header, data, Py_ssize_t start)
    cpdef decode_body(self, Header header, body)
    cpdef decode_into(self, body, target)
