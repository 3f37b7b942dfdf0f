"""Dials the user's address, for a connection's first rail."""

from __future__ import annotations

import trio

from .._errors import ConfigError
from .._runtime.runtime import Runtime
from ..fabric.address import Address, is_loopback
from ..protocols.errors import Reason
from ..protocols.handshake import Refused
from ..protocols.requests import FIRST_RAIL, ConnectAnswer, ConnectRequest
from ..transports.link import LinkError, StreamLink
from .agreement import Agreement, Dialled
from .handshake import LinkHandshake


def need_secret(doing: str) -> ConfigError:
    return ConfigError(
        f"{doing} goes beyond loopback, so it needs a secret. Give every host the same secret= "
        "(`messenger keygen FILE` makes one), or on a network that you trust say insecure=True."
    )


async def dial(runtime: Runtime, address: Address) -> StreamLink:
    """Dial the user's address. Its name may not resolve as it did when that was checked."""
    link = await runtime.platform.dialled.dial(address.host, address.port)
    if not (runtime.settings.may_leave_loopback or is_loopback(link.remote[0])):
        link.close()
        raise LinkError(Reason("secret_missing", str(need_secret(f"dialling {address}"))))
    return link


async def request_connection(
    runtime: Runtime, address: Address, name: str | None
) -> tuple[Agreement, LinkHandshake]:
    """Dial, authenticate and swap offers. Raises ConfigError, LinkError or ProtocolError."""
    if not runtime.settings.may_leave_loopback and not all(
        map(is_loopback, await runtime.platform.resolve(address.host))
    ):
        raise need_secret(f"dialling {address}")
    # Each of our secrets in turn, since the peer may not have the newest yet.
    choices = [[key] for key in runtime.keys] or [[]]
    while True:
        keys, link = choices.pop(0), await dial(runtime, address)
        try:
            return await _request(runtime, address, name, link, keys)
        except BaseException as error:
            link.close()
            if not (choices and isinstance(error, Refused) and error.reason.code == "wrong_secret"):
                raise


async def _request(
    runtime: Runtime, address: Address, name: str | None, link: StreamLink, keys: list[bytes]
) -> tuple[Agreement, LinkHandshake]:
    if loopback := is_loopback(link.remote[0]):
        ours = await runtime.monitor.loopback_offer()
    else:
        await runtime.monitor.start()
        ours = runtime.monitor.offer(narrow=address.selectors)
    handshake = LinkHandshake(runtime, link, keys)
    await handshake.begin()
    if name is not None and handshake.peer.name != name:
        detail = f"{address} is {handshake.peer.name!r}, not {name!r}"
        raise Refused(Reason("wrong_peer", detail, "Check the address, or the name."))
    request = ConnectRequest(FIRST_RAIL, ours)
    answer = ConnectAnswer.from_wire(await handshake.request(request.to_wire()))
    await trio.lowlevel.checkpoint_if_cancelled()  # the messenger may have closed
    terms = runtime.hello.agree(handshake.peer)
    side = Dialled(address, keys, answer.ports, handshake.rtt)
    return Agreement(terms, answer.ticket, (ours, answer.offer), loopback, side), handshake
