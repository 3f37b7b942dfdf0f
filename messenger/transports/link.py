"""What a rail needs of a transport: a reliable byte stream that never blocks.

A link knows nothing of messages, and makes no promise once it has failed: whatever it had not
delivered is sent again by the connection.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Protocol

from .._bytes import LinkIO
from .._errors import Explained
from .._pieces import Pieces
from ..protocols.endpoint import Endpoint
from ..protocols.transport import Traits


class LinkError(Explained):
    """A link could not be made, or has failed for good."""


class Span(NamedTuple):
    """Memory to pin. Whoever asks keeps it alive for as long as a card may use it."""

    address: int
    size: int
    writable: bool
    limited: bool
    """Whether `max_registered` bounds it."""
    incidental: bool = False
    """Whether it is a block of memory that is no region, for which a copy is nearly as good."""


class Pin(Protocol):
    """Memory that is registered in one `Domain`."""

    def close(self) -> None:
        """Only once no loan or write uses it. Safe twice, and after the domain's end."""


class Domain(Protocol):
    """Where memory is pinned for some links. A pin that is refused is a LinkError."""

    @property
    def has_windows(self) -> bool:
        """Whether a pin can be lent in parts and taken back. If not, a writable pin is the loan."""

    def pin(self, span: Span) -> Pin: ...

    async def pin_in_thread(self, span: Span) -> Pin: ...


class Loan(NamedTuple):
    targets: bytes
    """For the peer's `Link.write`: an array of `TARGET`, with one for each piece."""
    handle: Any


class Link(ABC):
    """A byte stream on one path. A handshake holds it first, and then a `RailDriver`.

    One task may wait to read and one to write, while any task calls the rest.
    """

    __slots__ = ()
    has_ring: ClassVar[bool] = False
    """Whether `send` copies into memory that `reserve` gives too. If not, each is a system call."""

    @abstractmethod
    def send(self, *parts: bytes | memoryview) -> int:
        """Take what fits of these, in order, and return how many bytes that was."""

    def reserve(self) -> memoryview:
        """Where to make the next bytes to send. Unless it is empty, call `commit` next."""
        raise NotImplementedError

    def commit(self, count: int) -> None:
        """Send the first `count` bytes of what `reserve` gave."""
        raise NotImplementedError

    def native_io(self) -> LinkIO | None:
        """`send` and `receive_into` with no Python in the way."""
        return None

    @abstractmethod
    def receive_into(self, buffer: memoryview) -> int:
        """Return how many bytes were read: 0 if none are here. The stream's end is a LinkError."""

    @abstractmethod
    async def wait_readable(self) -> None:
        """Return when `receive_into` may have bytes or an error. It may return for nothing."""

    def watch(self, on_readable: Callable[[], None], failed: Callable[[Exception], None]) -> bool:
        """Call back for as long as it is readable. False means that it needs a task."""
        return False

    def unwatch(self) -> None:  # noqa: B027
        """Undo `watch`. Safe twice."""

    def rearm(self) -> None:  # noqa: B027
        """Another task has read the bytes, so let only new ones end `wait_readable`.

        No task may be in `wait_writable`.
        """

    @abstractmethod
    async def wait_writable(self) -> None:
        """Return when `send` or `write` may take more or fail. It may return for nothing."""

    @abstractmethod
    def close(self) -> None:
        """Free everything. Waiters wake, and all later calls raise LinkError. Safe twice."""

    def on_joined(self) -> None:  # noqa: B027
        """Its handshake is over, and it is now a rail."""

    def is_unreachable(self) -> bool:
        """Whether the peer's kernel or card is silent too, which a merely busy peer's is not."""
        return False

    # Only a link with a `domain` has the rest. Lending, taking back and writing go on after the
    # call returns, until their ticket has finished or `close` has returned.

    @property
    def domain(self) -> Domain | None:
        return None

    def lend(self, pin: Pin, pieces: Pieces, *, with_gaps: bool) -> Loan | None:
        """Let this peer alone write to these, and `with_gaps` perhaps to what lies between them.

        None means that it cannot be done now.
        """
        raise NotImplementedError

    def take_back(self, loan: Loan) -> int:
        """Return the ticket to wait for. With no windows, the pin must then be closed too."""
        raise NotImplementedError

    def write(self, pin: Pin, pieces: Pieces, targets: bytes, offset: int) -> int:
        """Copy straight into a loan of the peer's, from `offset` on. Return how many bytes fitted.

        They are in place before any that are sent later can be read.
        """
        raise NotImplementedError

    def ticket(self) -> int:
        """Stands for all the lending, taking back and writing so far."""
        raise NotImplementedError

    def has_finished(self, ticket: int) -> bool:
        """If not, `wait_readable` returns once it has."""
        raise NotImplementedError


class StreamLink(Link):
    """A link that was dialled by address."""

    __slots__ = ()
    local: tuple[str, int]
    remote: tuple[str, int]

    @abstractmethod
    def tie(self, endpoint: Endpoint) -> None:
        """Send by that endpoint's card and no other, in its traffic class."""

    @abstractmethod
    def mark(self, traffic_class: int) -> None: ...


class LinkListener(ABC):
    """Accepts the links that are dialled to one address."""

    address: tuple[str, int]

    @abstractmethod
    async def accept(self) -> StreamLink:
        """Return one that is waiting without yielding, so that a busy loop accepts them all.

        A LinkError means that the process is short of descriptors for now.
        """

    @abstractmethod
    def close(self) -> None: ...


class PendingLink(Protocol):
    """One end of a negotiated link, whose ends have yet to swap tokens over another rail.

    dialler                          listener
    p = open(); p.token         -->  q = open(); await q.meet(token)
    await p.meet(token)         <--  q.token
    await p.established()            await q.established()
    sends first
    """

    @property
    def token(self) -> dict[str, Any]:
        """What the other end must know, in types that msgpack can carry."""

    async def meet(self, token: object) -> None:
        """Aim at the other end. Its token is unchecked input: a bad one is a LinkError."""

    async def established(self) -> Link:
        """The link, which the caller now owns. Nothing has yet proved that the path works."""

    def close(self) -> None:
        """Free everything, unless `established` has returned. Safe twice."""


class DialledTransport(Protocol):
    """The transport that reaches the addresses which users give."""

    @property
    def traits(self) -> Traits: ...

    async def listen(self, host: str, port: int) -> LinkListener:
        """Raises OSError."""

    async def dial(self, host: str, port: int, via: Endpoint | None = None) -> StreamLink: ...


class LinkUser(Protocol):
    """The connection that a negotiated link is for. Scarce memory goes to the busiest."""

    def traffic(self) -> float:
        """Bytes a second lately, on all of its rails."""

    def needs_links(self) -> bool:
        """Whether it has no other rail that could carry payload."""


class NegotiatedTransport(Protocol):
    """One messenger's use of a transport whose ends find each other over another rail."""

    @property
    def traits(self) -> Traits: ...

    async def open(
        self,
        local: Endpoint,
        remote: Endpoint,
        *,
        mtu: int,
        dialler: bool,
        user: LinkUser | None = None,
        flow: int = 0,
    ) -> PendingLink:
        """With a `user`, the link's memory follows traffic, which the peer must know how to bear.

        Links that a dialler gives consecutive `flow`s take different members of a bond.
        """

    def close(self) -> None:
        """Close every link."""
