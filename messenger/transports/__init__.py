"""RDMA and TCP, behind the one small interface in `link`. Each has its `traits`."""
