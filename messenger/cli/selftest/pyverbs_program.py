"""Sends over pairs of GIDs with pyverbs alone: a WRITE and a SEND each way, all verified.

It is run as a file, perhaps by an older Python, and imports nothing of ours. It finds its own rows
in the GID and P_Key tables. Each request and answer is a line of JSON: see `PyverbsProcess`.
"""

import errno
import hashlib
import importlib.util
import ipaddress
import json
import random
import socket
import sys
import time
from contextlib import ExitStack, suppress
from typing import Any, Callable, Dict, List, Optional

SIZE = 64 << 10
SOURCE, RECEIVED, WRITTEN = 0, SIZE, 2 * SIZE
PATIENCE = 15.0
UNREACHABLE = errno.ETIMEDOUT, errno.ENETUNREACH, errno.EHOSTUNREACH

# The numbers of the verbs ABI, since pyverbs has moved their names between releases.
GID_TYPES = {"ib": 0, "roce1": 1, "roce2": 2}
LOCAL_WRITE, REMOTE_WRITE = 1, 2
QPT_RC, QPF_GRH_REQUIRED = 2, 1
WR_RDMA_WRITE, WR_SEND = 0, 2
WC_SUCCESS, WC_FLUSHED, WC_RETRY_EXCEEDED = 0, 5, 12

Json = Dict[str, Any]


class LostOnWire(Exception):
    """Packets were lost or changed."""


def gid_text(address: str) -> str:
    digits = ipaddress.IPv6Address(address if ":" in address else "::ffff:" + address).packed.hex()
    return ":".join(digits[start : start + 4] for start in range(0, 32, 4))


def payload(psn: int) -> bytes:
    return hashlib.shake_128(str(psn).encode()).digest(SIZE)


class PyverbsEnd:
    """One queue pair. `state` is a `PairEnd`, and after an error at either end it does no more."""

    def __init__(self, local: Json, remote: Json, mtu: int) -> None:
        self.local, self.remote, self.mtu = local, remote, mtu
        self.state: Json = {"psn": random.getrandbits(24)}
        self.theirs: Json = {}
        self.completions_due = 0

    def attempt(self, step: Callable[..., None], *args: object) -> None:
        try:
            if not (self.state.get("error") or self.theirs.get("error")):
                step(self, *args)
        except Exception as error:  # pyverbs raises many kinds, and each is a result
            lost = isinstance(error, LostOnWire) or getattr(error, "error_code", 0) in UNREACHABLE
            self.state.update(error=(str(error) or repr(error))[:500], on_wire=lost)

    def open(self, stack: ExitStack) -> None:
        from pyverbs.cq import CQ
        from pyverbs.device import Context
        from pyverbs.mr import MR
        from pyverbs.pd import PD
        from pyverbs.qp import QP, QPCap, QPInitAttr

        context = stack.enter_context(Context(name=self.local["device"]))
        port = context.query_port(self.local["port"])
        self.gid_index = self.find_gid(context)
        self.pkey_index = self.find_pkey(context, port.pkey_tbl_len)
        domain = stack.enter_context(PD(context))
        self.memory = stack.enter_context(MR(domain, 3 * SIZE, LOCAL_WRITE | REMOTE_WRITE))
        self.memory.write(payload(self.state["psn"]) + bytes(2 * SIZE), 3 * SIZE)
        self.queue = stack.enter_context(CQ(context, 4))
        room = QPCap(max_send_wr=2, max_recv_wr=1)
        wanted = QPInitAttr(qp_type=QPT_RC, scq=self.queue, rcq=self.queue, cap=room)
        self.pair = stack.enter_context(QP(domain, wanted))
        self.state.update(qpn=self.pair.qp_num, lid=port.lid)
        self.state.update(address=self.memory.buf + WRITTEN, key=self.memory.rkey)
        self.state["grh"] = self.local["kind"] != "ib" or bool(port.flags & QPF_GRH_REQUIRED)

    def find_gid(self, context: Any) -> int:
        local, ports = self.local, range(1, context.query_device().phys_port_cnt + 1)
        on_netdev = local["kind"] != "ib" and local["netdev"]
        for row in context.query_gid_table(sum(context.query_port(n).gid_tbl_len for n in ports)):
            if (
                (row.port_num, row.gid_type) == (local["port"], GID_TYPES[local["kind"]])
                and context.query_gid(row.port_num, row.gid_index).gid == gid_text(local["address"])
                and (not on_netdev or row.ndev_ifindex == socket.if_nametoindex(local["netdev"]))
            ):
                return int(row.gid_index)
        raise LookupError(f"{local['device']} has no GID for {local['address']}")

    def find_pkey(self, context: Any, count: int) -> int:
        if self.local["kind"] != "ib":
            return 0
        table = [socket.ntohs(context.query_pkey(self.local["port"], n)) for n in range(count)]
        full = (self.local["pkey"] or self.remote["pkey"] or 0xFFFF) | 0x8000
        return table.index(full if full in table else full & 0x7FFF)

    def connect(self) -> None:
        from pyverbs.addr import GID, AHAttr, GlobalRoute
        from pyverbs.qp import QPAttr
        from pyverbs.wr import RecvWR

        local, theirs = self.local, self.theirs
        here, there = gid_text(local["address"]), gid_text(self.remote["address"])
        route = GlobalRoute(
            GID(there),
            sgid_index=self.gid_index,
            hop_limit=64,
            traffic_class=local["traffic_class"],
        )
        is_global = int(self.state["grh"] or theirs["grh"] or here[:19] != there[:19])
        path = QPAttr(port_num=local["port"], path_mtu=self.mtu.bit_length() - 8)
        path.ah_attr = AHAttr(
            dlid=theirs["lid"],
            sl=local["sl"],
            is_global=is_global,
            port_num=local["port"],
            gr=route,
        )
        path.pkey_index, path.qp_access_flags = self.pkey_index, REMOTE_WRITE
        path.dest_qp_num, path.rq_psn, path.sq_psn = theirs["qpn"], theirs["psn"], self.state["psn"]
        path.timeout, path.retry_cnt = 17, 6  # seven tries, 0.54 s apart
        path.min_rnr_timer, path.rnr_retry = 12, 6
        self.pair.to_rts(path)
        self.pair.post_recv(RecvWR(num_sge=1, sg=self.piece(RECEIVED)))

    def piece(self, offset: int) -> List[Any]:
        from pyverbs.wr import SGE

        return [SGE(self.memory.buf + offset, SIZE, self.memory.lkey)]

    def send(self) -> None:
        from pyverbs.wr import SendWR

        write = SendWR(opcode=WR_RDMA_WRITE, num_sge=1, sg=self.piece(SOURCE))
        write.set_wr_rdma(self.theirs["key"], self.theirs["address"])
        self.pair.post_send(write)
        self.pair.post_send(SendWR(opcode=WR_SEND, num_sge=1, sg=self.piece(SOURCE)))
        self.completions_due = 3

    def finish(self, deadline: float) -> None:
        from pyverbs.cq import cqe_status_to_str

        while self.completions_due:
            completions = self.queue.poll()[1]
            if not completions:
                if time.monotonic() > deadline:
                    raise LostOnWire(f"nothing came in {PATIENCE:g} s")
                time.sleep(0.005)
            elif completions[0].status == WC_SUCCESS:
                self.completions_due -= 1
            elif completions[0].status != WC_FLUSHED:  # which only follows the cause
                kind = LostOnWire if completions[0].status == WC_RETRY_EXCEEDED else RuntimeError
                raise kind(cqe_status_to_str(completions[0].status))
        if self.memory.read(2 * SIZE, RECEIVED) != 2 * payload(self.theirs["psn"]):
            raise LostOnWire("the bytes that came are not those that were sent")


def describe() -> Optional[str]:
    """Which pyverbs this is, if there is one. One that is broken raises."""
    if importlib.util.find_spec("pyverbs") is None:
        return None
    import pyverbs.qp

    return str(pyverbs.qp.__file__)


def answer(value: object) -> None:
    print("\nanswer", json.dumps(value), flush=True)


def run_pairs(pairs: List[Any], stack: ExitStack) -> None:
    ends = [PyverbsEnd(*pair) for pair in pairs]
    for end in ends:
        end.attempt(PyverbsEnd.open, stack)
    for step in PyverbsEnd.connect, PyverbsEnd.send:
        answer([end.state for end in ends])
        for end, theirs in zip(ends, json.loads(input())["advance"]):
            end.theirs = theirs
            end.attempt(step)
    deadline = time.monotonic() + PATIENCE
    for end in ends:
        end.attempt(PyverbsEnd.finish, deadline)
    answer([end.state for end in ends])


def main() -> None:
    answer(describe())
    stack = ExitStack()
    for line in sys.stdin:
        stack.close()  # only now, since the peer may have needed them to acknowledge
        run_pairs(json.loads(line)["open"], stack)


if __name__ == "__main__":
    with suppress(EOFError):
        main()
