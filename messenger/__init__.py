"""Messages over RDMA and TCP, for trio."""
