"""Dispatch's channels on one connection."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from .._api.layer import Connection, LayerChannel, agreed_features, wait_for_room
from ..protocols.dispatch import (
    LANE_COUNT,
    WAIT,
    Greeting,
    Profile,
    Taken,
    WaitProbe,
    channels_for,
    parse_control,
)
from ..protocols.errors import MessengerError, ProtocolError, Reason

TRY_AGAIN = Greeting(WAIT, 0, 0, False).to_wire()


class DispatchChannels:
    """A connection, its control channel, and a channel for each lane."""

    def __init__(self, connection: Connection, channels: list[LayerChannel]) -> None:
        self.connection, self.peer = connection, connection.peer
        self._control, *self.lanes = channels
        self.has_replies = len(self.lanes) == LANE_COUNT
        """False for a peer of release 1, which has no profiles or probes either."""
        self.our_profile: Profile | None = None
        """The last that was sent."""
        self.profile: Profile | None = None

    @classmethod
    def open(cls, connection: Connection) -> DispatchChannels:
        wanted = channels_for(agreed_features(connection))
        return cls(connection, [LayerChannel.open(connection, *each) for each in wanted])

    @classmethod
    async def accept(cls, connection: Connection) -> DispatchChannels:
        names = [name for name, _ in channels_for(agreed_features(connection))]
        channels = [await LayerChannel.accept(connection, "dispatch") for _ in names]
        if [each.public.name for each in channels] != names:
            raise ProtocolError("the peer opened the wrong channels")
        return cls(connection, channels)

    async def send_profile(self, profile: Profile) -> None:
        """The first goes before the greeting."""
        self.our_profile = profile
        if self.has_replies:
            await self._control.public.send(profile.to_wire())

    async def wait_to_greet(self) -> None:
        """After this, `send_control` has room for a greeting."""
        await wait_for_room(self._control.public, len(TRY_AGAIN))

    async def receive_greeting(self, *kinds: int) -> Greeting:
        if self.has_replies:
            if not isinstance(profile := await self.receive_control(), Profile):
                raise ProtocolError("the peer did not begin with its profile")
            self.profile = profile
        return Greeting.from_wire(await self._control.public.receive(), *kinds)

    def refuse(self, reason: Reason) -> None:
        """In place of a greeting."""
        self._control.close(reason)

    def send_control(self, data: bytes) -> bool:
        """False means that the channel is full: try again later."""
        try:
            return self._control.try_send(data)
        except MessengerError:
            return True  # the channel's reader meets it too

    def send_probe(self, probe: WaitProbe) -> None:
        """It is dropped unless it can go at once."""
        try:
            data = self._control.encode(probe.to_wire(), self._control.max_inline)
            if self.has_replies and isinstance(data, bytes):
                self._control.try_send_packed(data)
        except MessengerError:
            pass

    async def receive_control(self) -> Taken | Profile | WaitProbe | None:
        return parse_control(await self._control.public.receive(), len(self.lanes))

    def call_on_control(self, callback: Callable[[], None] | None) -> None:
        """Call it now and at each change, with no task between. It must `take_control`."""
        self._control.call_on_input(callback)
        if callback:
            self._control.call_back()

    def take_control(self) -> Iterator[Taken | Profile | WaitProbe | None]:
        """All that has come. Raises as `receive_control` does."""
        while (message := self._control.take()) is not None:
            value = self._control.decode_parts(message) if type(message) is tuple else message
            yield parse_control(value, len(self.lanes))
