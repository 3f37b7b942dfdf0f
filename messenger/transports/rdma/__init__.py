"""Links over RDMA: RoCE v1 and v2, InfiniBand and iWARP. docs/hardware.md says how they work."""

from ._transport import Rdma

__all__ = ["Rdma"]
