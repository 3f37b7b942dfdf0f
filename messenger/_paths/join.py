"""The I/O of the listener's end of a probe."""

from __future__ import annotations

from collections.abc import Callable

from .._runtime.runtime import Runtime
from ..protocols.paths import UNKNOWN_CONNECTION, AcceptLink, PathMachine
from ..protocols.requests import JoinAnswer, JoinRequest
from ..transports.link import Link, LinkError, LinkUser
from .agreement import Agreement
from .handshake import LinkHandshake


def check_join(
    agreement: Agreement, machine: PathMachine, handshake: LinkHandshake, request: JoinRequest
) -> None:
    """Raise `Refused` unless the request is from this connection's peer, and there is room."""
    if (
        handshake.peer.incarnation != agreement.terms.incarnation
        or not handshake.proves_name(agreement)
        or not handshake.is_proof(request.proof, agreement.ticket, dialler=True)
    ):
        raise handshake.state.refuse(UNKNOWN_CONNECTION)
    if refusal := machine.check_room():
        raise handshake.state.refuse(refusal)


async def answer_join(
    agreement: Agreement, machine: PathMachine, handshake: LinkHandshake, mtu: int = 0
) -> None:
    """Finish the handshake of a request that has been checked."""
    answer = JoinAnswer(handshake.state.proof(agreement.ticket, dialler=False))
    await handshake.send(answer.to_wire(), 2 * mtu)
    await handshake.receive()
    await handshake.wait_for_record()  # release 1 also confirms the links that it then closes
    if refusal := machine.check_room():  # others have joined meanwhile
        raise LinkError(refusal)


async def accept_link(
    runtime: Runtime,
    agreement: Agreement,
    machine: PathMachine,
    order: AcceptLink,
    act: Callable[[], None],
    user: LinkUser | None,
) -> LinkHandshake:
    """Carry out an `AcceptLink`. `act` has the machine's actions carried out."""
    link = await _negotiate(runtime, machine, order, act, user)
    try:
        handshake = LinkHandshake(runtime, link, agreement.link_keys)
        request = JoinRequest.from_wire(await handshake.receive_request())
        check_join(agreement, machine, handshake, request)
        await answer_join(agreement, machine, handshake, order.mtu)
    except BaseException:
        link.close()
        raise
    return handshake


async def _negotiate(
    runtime: Runtime,
    machine: PathMachine,
    order: AcceptLink,
    act: Callable[[], None],
    user: LinkUser | None,
) -> Link:
    path, transport = order.path, runtime.negotiated[order.path.transport]
    pending = await transport.open(path.local, path.remote, mtu=order.mtu, dialler=False, user=user)
    try:
        await pending.meet(order.token)
        machine.on_token(order.number, pending.token)
        act()
        return await pending.established()
    finally:
        pending.close()
