"""What TCP and RDMA are like. The simulated ones say the same of themselves."""

from __future__ import annotations

from ..protocols.transport import Traits

RDMA = Traits(
    name="rdma",
    rank=0,
    needs_checksum=False,
    remote_write=True,
    # A queue pair reports its own failure, and one lost packet costs it a whole ACK timeout.
    # That is at most 4 x 0.27 s, and a rail stalls only after one and a half times its patience.
    patience=0.75,
    # A card's queue drains in microseconds, so there it is Python that large chunks spare.
    min_chunk=1 << 20,
    negotiated=True,
    lingers=False,
)
TCP = Traits(
    name="tcp",
    rank=1,
    needs_checksum=True,
    remote_write=False,
    patience=0.1,
    min_chunk=64 << 10,
    negotiated=False,
    lingers=True,
)
