from messenger._runtime.scheduling import Spinner

SPIN = 500e-6


class Machine:
    """A clock that moves only as each wait says."""

    def __init__(self):
        self.now, self.spinner = 1.0, Spinner(lambda: self.now, SPIN)

    def wait(self, poll_takes, found=True):
        """Return how long was spent spinning."""

        def poll():
            self.now += poll_takes
            return found

        began = self.now
        self.spinner.spin(poll)
        spent = self.now - began
        self.now += 100e-6
        return spent


async def test_spinning_goes_on_while_it_pays_and_through_a_hiccup():
    machine = Machine()
    assert all(machine.wait(3e-3 if turn % 500 == 0 else 20e-6) for turn in range(5000))


async def test_spinning_backs_off_from_a_quiet_peer_and_comes_back():
    machine = Machine()
    assert sum(bool(machine.wait(100e-6, found=False)) for _ in range(10_000)) < 15
    assert all([machine.wait(20e-6) for _ in range(5000)][-100:])


async def test_spinning_stops_when_it_loses_the_core_even_if_most_spins_pay():
    machine = Machine()
    spent = sum(machine.wait(3e-3 if turn % 7 == 0 else 20e-6) for turn in range(50_000))
    assert spent < 0.02 * machine.now
