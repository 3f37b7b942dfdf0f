"""Dispatch's channels on one connection."""

from __future__ import annotations

from .._api.layer import Connection, LayerChannel
from ..protocols.dispatch import CHANNELS
from ..protocols.errors import MessengerError, ProtocolError


class DispatchChannels:
    """A connection, its control channel, and a channel for each lane."""

    def __init__(self, connection: Connection, channels: list[LayerChannel]) -> None:
        self.connection, self.peer = connection, connection.peer
        self._control, *self.lanes = channels

    @classmethod
    def open(cls, connection: Connection) -> DispatchChannels:
        return cls(connection, [LayerChannel.open(connection, *each) for each in CHANNELS])

    @classmethod
    async def accept(cls, connection: Connection) -> DispatchChannels:
        channels = [await LayerChannel.accept(connection, "dispatch") for _ in CHANNELS]
        if [each.public.name for each in channels] != [name for name, _ in CHANNELS]:
            raise ProtocolError("the peer opened the wrong channels")
        return cls(connection, channels)

    def send_control(self, data: bytes) -> bool:
        """False means that the channel is full: try again later."""
        try:
            return self._control.try_send(data)
        except MessengerError:
            return True  # the channel's reader meets it too

    async def receive_control(self) -> object:
        return await self._control.public.receive()
