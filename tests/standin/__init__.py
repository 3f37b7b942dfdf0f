"""A strict stand-in for libibverbs, which moves real bytes between processes at native speed.

    with Fabric() as fabric:
        card = fabric.add_card("a", "mlx5_0")
        card.port.add_address("198.51.100.1", ifindex=2)  # a v1 row and a v2 row
        subprocess.Popen([...], env=fabric.environment("a"))
        card.reset()

As on hardware: send slots are free only when polled; MTUs, GID types, P_Keys and PSNs must match;
keys and bounds are checked; completions vanish with their queue pair; inline limits are small; and
a completion can land just before arming. Breaking the contract (an overrun, a SEND with no receive
posted, a buffer reused early, a wrong order of teardown...) aborts the process with a message, and
leaving the `with` block raises it. Unlike hardware, retries run out at once.

Type 2 windows are bound and invalidated in the order of their send queue. On every card an iova
must equal its address modulo 2^31, as mlx4 needs, and a WRITE's source must stay registered until
its completion has been polled.
"""

import ctypes
import enum
import mmap
import os
import shutil
import struct
import tempfile
from ctypes import c_char, c_uint8, c_uint16, c_uint32, c_uint64
from ipaddress import IPv6Address, ip_address
from pathlib import Path

from .build import Unavailable, library_folder, sanitizer_environment

__all__ = ["Card", "Event", "Fabric", "Port", "Transport", "Unavailable", "Wire", "with_memlock"]

GID_TYPES = {"ib": 0, "roce1": 1, "roce2": 2}

Event = enum.IntEnum(
    "Event",
    """CQ_ERR QP_FATAL QP_REQ_ERR QP_ACCESS_ERR COMM_EST SQ_DRAINED PATH_MIG PATH_MIG_ERR
    DEVICE_FATAL PORT_ACTIVE PORT_ERR LID_CHANGE PKEY_CHANGE SM_CHANGE SRQ_ERR SRQ_LIMIT_REACHED
    QP_LAST_WQE_REACHED CLIENT_REREGISTER GID_CHANGE WQ_FATAL""",
    start=0,
)


class Wire(enum.IntEnum):
    GOOD = 0
    CUT = 1
    """Sends fail with "retry exceeded"."""
    SILENT = 2
    """Sends vanish and never complete. Their queue pair fails at its next send after healing."""


class Transport(enum.IntEnum):
    IB = 0
    """InfiniBand and RoCE."""
    IWARP = 1
    """It can be listed and opened, but there is no rdma_cm to connect it."""
    UNSPECIFIED = 4
    """As EFA, which has no RC queue pairs."""


def _words(names, kind=c_uint32):
    return [(name, kind) for name in names.split()]


class _Row(ctypes.Structure):
    _fields_ = [("gid", c_uint8 * 16), *_words("valid type ifindex network")]


class Port(ctypes.Structure):
    """Fields may be set at any time. Packets above `wire_mtu` are lost.

    `last_*` tell how the latest queue pair was connected. `bytes_sent` counts SENDs, and
    `bytes_written` WRITEs.
    """

    _fields_ = [
        ("bytes_sent", c_uint64),
        ("bytes_written", c_uint64),
        *_words("infiniband active mtu lid grh_required wire wire_mtu"),
        *_words("last_mtu last_traffic_class last_sl last_pkey last_global"),
        *_words("last_timeout last_retry_count last_rnr_retry _flow_mask"),
        ("_pkeys", c_uint16 * 8),
        ("rows", _Row * 32),
    ]

    def members_used(self, count):
        """Those of a bond of 2, 4 or 8 to which its queue pairs' flow labels have hashed."""
        return {flow % count for flow in range(32) if self._flow_mask >> flow & 1}

    @property
    def pkeys(self):
        return tuple(self._pkeys)

    @pkeys.setter
    def pkeys(self, pkeys):
        self._pkeys = tuple(pkeys)
        self.card.raise_event(Event.PKEY_CHANGE, self.number)

    def add_gid(self, address, kind, *, ifindex=0, network=0, index=None):
        """Packets pass only between rows of one `network`. Returns the row's index."""
        if index is None:
            index = next(index for index, row in enumerate(self.rows) if not row.valid)
        row = self.rows[index]
        row.gid[:] = _packed(address)
        row.type, row.ifindex, row.network = GID_TYPES[kind], ifindex, network
        row.valid = True
        self.card.raise_event(Event.GID_CHANGE, self.number)
        return index

    def add_address(self, address, *, ifindex, network=0):
        for kind in ("roce1", "roce2"):
            self.add_gid(address, kind, ifindex=ifindex, network=network)

    def remove_address(self, address):
        for row in self.rows:
            if bytes(row.gid) == _packed(address):
                row.valid = False
        self.card.raise_event(Event.GID_CHANGE, self.number)

    def make_infiniband(self, gid, *, lid, pkeys=(0xFFFF,), grh_required=False):
        self.infiniband, self.lid, self.grh_required = True, lid, grh_required
        self.pkeys = pkeys
        self.add_gid(gid, "ib", index=0)

    def set_active(self, active):
        self.active = active
        self.card.raise_event(Event.PORT_ACTIVE if active else Event.PORT_ERR, self.number)


class Card(ctypes.Structure):
    """Its counters, and settings that may be changed at any time.

    `contexts`, `objects` and `pinned_bytes` (whole pages, of regions) count what is open now, and
    the other counters only rise. `commands` are those that a real card's firmware would run, and
    `charged_ns` is what they would cost a core, by the model in standin.h: it is added up, not
    slept. `copy_ns` is real time spent playing the card, in copies, locks and commands.
    `access_errors` are WRITEs that this card refused.

    With `bind_fails`, binds complete with an error, or if it is EINVAL cannot be posted. With
    `ignores_iova`, as on vmw_pvrdma, a new region answers only at its real address. The next
    `spurious_rnrs` tries of SENDs to this card are answered "receiver not ready". `windows`,
    `vectors` and `vendor_id` are read when a process opens the device, and `transport` when it
    first lists it.
    """

    _fields_ = [
        ("host", c_char * 32),
        ("name", c_char * 32),
        *_words(
            "copy_ns charged_ns commands pkey_reads binds invalidations access_errors", c_uint64
        ),
        *_words("registrations relaxed_registrations registered_bytes pinned_bytes", c_uint64),
        *_words("listed incarnation resets contexts objects spurious_rnrs _vector_mask"),
        *_words("open_errno max_inline late_completions port_count"),
        *_words("windows bind_fails ignores_iova vectors transport vendor_id"),
        ("_ports", Port * 2),
    ]

    @property
    def ports(self):
        ports = self._ports[: self.port_count]
        for number, port in enumerate(ports, 1):
            port.card, port.number = self, number
        return ports

    @property
    def port(self):
        return self.ports[0]

    @property
    def vectors_used(self):
        """The completion vectors that queues have been given."""
        return {vector for vector in range(32) if self._vector_mask >> vector & 1}

    def raise_event(self, event, subject=0):
        """`subject` is a port or a queue pair's number. 0 is each context's oldest queue pair."""
        self._tell("events", struct.pack("iI", event, subject))

    def reset(self, *, event=True):
        """As mlx5 does: a fatal event, then EIO and no flushes. It is gone until `restore`."""
        self.listed = False
        self.resets += 1
        if event:
            self.raise_event(Event.DEVICE_FATAL)
        self.raise_event(-1)
        self._tell("channel", b"\0")

    def remove(self):
        """As bnxt_re does: it leaves the list and raises nothing. Wait for `contexts` to be 0."""
        self.listed = False

    def restore(self):
        self.incarnation += 1
        self.listed = True

    def _tell(self, kind, message):
        for path in self.folder.glob(f"{kind}-{self.index}-*"):
            try:
                fd = os.open(path, os.O_RDWR | os.O_NONBLOCK)
            except FileNotFoundError:
                continue
            os.write(fd, message)
            os.close(fd)


class _Header(ctypes.Structure):
    _fields_ = [("card_size", c_uint64), ("cards", Card * 256)]


class Fabric:
    """The cards of any number of hosts. Given a folder, it joins a fabric that exists."""

    def __init__(self, folder=None):
        self.folder = Path(folder or tempfile.mkdtemp(prefix="standin-"))
        with open(self.folder / "fabric", "r+b" if folder else "w+b") as file:
            if not folder:
                file.truncate(ctypes.sizeof(_Header))
            self._header = _Header.from_buffer(mmap.mmap(file.fileno(), ctypes.sizeof(_Header)))
        self._header.card_size = ctypes.sizeof(Card)

    @classmethod
    def current(cls):
        """The fabric that this process was started on."""
        return cls(os.environ["STANDIN_FABRIC"])

    def __enter__(self):
        return self

    def __exit__(self, *_):
        violations = self.violations()
        shutil.rmtree(self.folder)
        assert not violations, f"the verbs contract was violated: {violations}"

    def violations(self):
        path = self.folder / "violations"
        return path.read_text().splitlines() if path.exists() else []

    def add_card(
        self,
        host,
        name,
        *,
        ports=1,
        mtu=4096,
        max_inline=64,
        late_completions=True,
        windows=True,
        ignores_iova=False,
        vectors=4,
        transport=Transport.IB,
        vendor_id=0x02C9,
    ):
        """A RoCE card with no GIDs. Turn `late_completions` off to measure speed."""
        card = self._card(next(i for i, card in enumerate(self._header.cards) if not card.name))
        card.host, card.name, card.port_count = host.encode(), name.encode(), ports
        card.max_inline, card.late_completions = max_inline, late_completions
        card.windows, card.ignores_iova, card.vectors = windows, ignores_iova, vectors
        card.transport, card.vendor_id = transport, vendor_id
        for port in card.ports:
            port.active, port.mtu, port.wire_mtu, port.pkeys = True, mtu, 4096, (0xFFFF,)
        card.listed = True
        return card

    def card(self, host, name):
        names = [(card.host.decode(), card.name.decode()) for card in self._header.cards]
        return self._card(names.index((host, name)))

    def _card(self, index):
        card = self._header.cards[index]
        card.folder, card.index = self.folder, index
        return card

    def environment(self, host, *, sanitize=False, memlock=None, old_kernel=False, dontfork=False):
        """For a process on `host`. It may raise Unavailable.

        `sanitize` puts the stand-in and messenger's own C under ASan and UBSan. With `memlock`,
        start the process through `with_memlock` too. An `old_kernel` needs ibv_fork_init. With
        `dontfork`, ibv_is_fork_initialized says UNNEEDED and yet registered pages are hidden from
        a child, as with rdma-core before 51 once anybody has called ibv_fork_init.
        """
        environment = {**os.environ, **(sanitizer_environment() if sanitize else {})}
        environment |= {"STANDIN_FABRIC": str(self.folder), "STANDIN_HOST": host}
        paths = [str(library_folder(sanitize)), os.environ.get("LD_LIBRARY_PATH")]
        environment["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, paths))
        if memlock is not None:
            environment["STANDIN_MEMLOCK"] = str(memlock)
        if old_kernel:
            environment["STANDIN_OLD_KERNEL"] = "1"
        if dontfork:
            environment["STANDIN_DONTFORK"] = "1"
        return environment


def with_memlock(limit, command):
    """The command, changed to run under that limit on locked memory even as root."""
    unprivileged = ["setpriv", "--bounding-set=-ipc_lock"] if os.geteuid() == 0 else []
    return [*unprivileged, "prlimit", f"--memlock={limit}", *command]


def _packed(text):
    address = ip_address(text)
    return (address if address.version == 6 else IPv6Address(f"::ffff:{address}")).packed
