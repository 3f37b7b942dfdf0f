"""Orders of events in reads and writes that the simulated cards are too quick to give."""

from messenger.protocols import features, frames
from messenger.protocols.connection import JobEnded
from messenger.protocols.connection.transfers import MAX_OPEN_PARTS
from messenger.protocols.frames import TRANSFERS, frame

from ..support import KIB
from .pair import End, pieces, settle
from .test_fuzz import next_segment

TOKEN = b"t" * 16
LENT = 64 * KIB


def sharing():
    a, b = End(True, "writable", features.ALL), End(False, "writable", features.ALL)
    b.core.share(TOKEN, memoryview(pool := bytearray(LENT)), "rw")
    settle(a, b)
    return a, b, pool


def write(end, data):
    run = 0, len(data)
    return end.core.transfer(TOKEN, pieces(data, run), pieces(None, run), read=False)


def whole_but_still_lent():
    a, b, pool = sharing()
    b.slow_loans = []
    job = write(a, b"1" * LENT)
    settle(a, b)
    assert pool == b"1" * LENT and b.slow_loans and not a.seen(JobEnded)
    return a, b, pool, job


def test_a_later_write_waits_for_the_loan_of_a_cancelled_one_that_was_whole():
    """A repeat may have made it whole, with the first copy still on its way."""
    a, b, pool, job = whole_but_still_lent()
    a.core.stop_job(job, 0, force=False)
    assert [ended.job for ended in a.seen(JobEnded)] == [job]
    later = write(a, b"2")
    settle(a, b)
    assert pool[:1] == b"1"
    b.core.on_loan_returned(*b.slow_loans, 0)
    settle(a, b)
    assert pool[:1] == b"2" and a.seen(JobEnded)[1:] == [JobEnded(later, None)]


def test_a_cancelled_write_that_was_whole_no_longer_counts_against_the_limit():
    a, b, _, job = whole_but_still_lent()
    jobs = [write(a, b"2") for _ in range(MAX_OPEN_PARTS)]
    a.core.stop_job(job, 0, force=False)
    settle(a, b)
    b.core.on_loan_returned(*b.slow_loans, 0)
    settle(a, b)
    assert a.seen(JobEnded)[1:] == [JobEnded(each, None) for each in jobs]


def test_a_peer_s_long_reason_is_not_kept_to_be_sent_back():
    """A peer that read no answers could have us queue gigabytes of them."""
    _, b, _ = sharing()
    read = frame(frames.READ, TRANSFERS, 1, 1, [], TOKEN, pieces(None, (0, 1)).pack())
    stop = frame(frames.STOP, TRANSFERS, 1, ["code", "long" * 500, "long" * 500])
    b.feed(next_segment(b, read + stop))
    assert 0 < len(b.output()) < 200
