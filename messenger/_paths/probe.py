"""The I/O of one attempt, by the dialler, to make a rail of a path."""

from __future__ import annotations

from collections.abc import Callable

import trio

from .._runtime.runtime import Runtime
from ..protocols.control import Step
from ..protocols.endpoint import MAX_LANES
from ..protocols.errors import Reason
from ..protocols.handshake import Refused
from ..protocols.paths import Path, PathMachine, Redial, StartProbe
from ..protocols.requests import ID_SIZE, JoinAnswer, JoinRequest
from ..transports.link import Link, LinkError, LinkUser
from .agreement import Agreement, Dialled
from .choices import Choices
from .dialler import dial
from .handshake import LinkHandshake


def redial_key(agreement: Agreement, redial: Redial) -> tuple[int, Redial]:
    """What the connections to one peer wait under, in the `Pacer`."""
    return agreement.terms.incarnation, redial


class ProbeTask:
    """Carries out one `StartProbe` for a `PathDriver`. The machine keeps its deadlines."""

    def __init__(
        self,
        runtime: Runtime,
        agreement: Agreement,
        machine: PathMachine,
        order: StartProbe,
        act: Callable[[], None],
        user: LinkUser | None,
    ) -> None:
        """`act` has the machine's actions carried out."""
        assert isinstance(agreement.side, Dialled)
        self._runtime, self._agreement, self._dialled = runtime, agreement, agreement.side
        self._machine, self.order, self._act, self._user = machine, order, act, user
        self.step: Step = "connect"
        self._scope = trio.CancelScope()
        self._aborted: Reason | None = None
        self._answer: object = None
        self._answered = trio.Event()

    def abort(self, reason: Reason) -> None:
        self._aborted = reason
        self._scope.cancel()

    def on_answer(self, answer: object) -> None:
        self._answer = answer
        self._answered.set()

    async def run(self) -> LinkHandshake:
        """Raises LinkError or ProtocolError, and `step` says how far it got."""
        with self._scope:
            if self.order.redial:
                await self._runtime.pacer.wait_turn(redial_key(self._agreement, self.order.redial))
                self._machine.on_probe_begun(self.order.number, self._runtime.now())
                self._act()
            choices = self._choices()
            while True:
                link = await self._connect()
                try:
                    return await self._join(link, choices)
                except BaseException as error:
                    link.close()
                    if not choices.move_on(error):
                        raise
        assert self._aborted
        raise LinkError(self._aborted)

    async def _connect(self) -> Link:
        path, address = self.order.path, self._dialled.address
        if path is None:
            return await dial(self._runtime, address, await self._choose_host())
        if self.order.mtu:
            return await self._negotiate(path, self.order.mtu)
        port = self.order.port or address.port
        return await self._runtime.platform.dialled.dial(path.remote.address, port, path.local)

    async def _choose_host(self) -> str | None:
        """By turns, the address at which the peer was met, and any other that its name has."""
        known = self._dialled.contact.reached[0]
        if self.order.failures % 2 == 0:
            return known
        others = set(await self._runtime.platform.resolve(self._dialled.address.host)) - {known}
        return sorted(others)[int(self._runtime.chance() * len(others))] if others else None

    async def _negotiate(self, path: Path, mtu: int) -> Link:
        transport = self._runtime.negotiated[path.transport]
        if is_queued := not self._runtime.openings.value:
            self._machine.on_probe_queued(self.order.number)
        async with self._runtime.openings:
            if is_queued:
                self._machine.on_probe_begun(self.order.number, self._runtime.now())
                self._act()
            ends, flow = (path.local, path.remote), self._flow(path)
            pending = await transport.open(*ends, mtu=mtu, dialler=True, user=self._user, flow=flow)
        try:
            self._machine.on_token(self.order.number, pending.token)
            self._act()
            await self._answered.wait()
            if isinstance(self._answer, Reason):
                raise LinkError(self._answer)
            await pending.meet(self._answer)
            return await pending.established()
        finally:
            pending.close()

    def _flow(self, path: Path) -> int:
        """Consecutive for a bond's lanes. One that failed tries another, and so another member."""
        if path.lanes == 1:
            return 0
        first = MAX_LANES * (1 + self._agreement.ticket[0])  # of its id, which is no secret
        return first + path.lane + self.order.failures * (path.lanes + 1)

    async def _join(self, link: Link, choices: Choices) -> LinkHandshake:
        order, ticket = self.order, self._agreement.ticket
        self._enter("probe")
        handshake = LinkHandshake(self._runtime, link, choices.keys, tls=choices.is_certificate)
        await handshake.begin()
        if not handshake.proves_name(self._agreement):  # so nothing that it says may end us
            raise Refused(self._machine.wrong_peer(handshake.peer))
        if handshake.peer.incarnation != self._agreement.terms.incarnation:
            link.close()
            contact, now = handshake.contact(), self._runtime.now()
            self._machine.on_other_incarnation(order.number, handshake.peer, contact, now)
            self._act()
            await trio.sleep_forever()
        self._enter("mtu" if order.mtu else "join")
        ends = (order.path.local, order.path.remote) if order.path else None
        proof = handshake.state.proof(ticket, dialler=True)
        request = JoinRequest(order.number, ticket[:ID_SIZE], proof, ends)
        answer = await handshake.request(request.to_wire(), 2 * (order.mtu or 0))
        if not handshake.is_proof(JoinAnswer.from_wire(answer).proof, ticket, dialler=False):
            raise Refused(self._machine.wrong_peer(handshake.peer))
        if not order.mtu:
            self._dialled.keys[:] = choices.keys
        handshake.unsent = handshake.state.seal({})  # which makes it a rail at the listener
        return handshake

    def _enter(self, step: Step) -> None:
        self.step = step
        self._machine.on_probe_step(self.order.number, step)

    def _choices(self) -> Choices:
        if self.order.mtu:  # its first round trip must be small, and secrets may have changed
            return Choices([self._agreement.link_keys])
        if self._agreement.chains:
            return Choices([None])
        return Choices.for_rail(self._runtime.credentials, self._dialled.keys)
