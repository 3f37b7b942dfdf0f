cdef class Nic:
    cdef public object address, name, device, loop, on_link_change
    cdef public dict links
    cdef public set cut_off_from
    cdef public Py_ssize_t network
    cdef public double busy_until, full_rate, rate, mtu
    cdef public bint corrupt_next, has_windows, has_power, up, stalled, deaf, mute, rdma_blocked

    cpdef bint loses(self, Nic target, rdma_size=*)
