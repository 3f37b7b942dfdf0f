"""Raft on dispatch, a check of its history, and three bugs to plant. fuzz_raft.py runs it.

It follows Ongaro and Ousterhout's paper, with no snapshots and no changes of membership. The state
machine is the log itself.
"""

import json
from dataclasses import dataclass
from functools import partial

import trio

from messenger.dispatch import Dispatcher, message

BUGS = ["unsynced-vote", "stale-read", "commit-by-counting"]
NODES = ["a", "b", "c"]
HEARTBEAT, ELECTION = 0.07, 0.15  # a follower waits for between one and two election times
THINK = 2.0  # the most that a client waits between requests


# Raft repeats whatever matters, so a message that cannot leave soon is better dropped.
@message(1, ttl=ELECTION)
@dataclass
class RequestVote:
    term: int
    last_term: int
    length: int


@message(2, ttl=ELECTION)
@dataclass
class Vote:
    term: int


@message(3, ttl=ELECTION)
@dataclass
class Append:
    term: int
    start: int
    previous_term: int
    entries: list
    commit: int


@message(4, ttl=ELECTION)
@dataclass
class Appended:
    term: int
    length: int
    """Of the prefix that is known to match. After a mismatch it is 0, and all is sent again."""


class History:
    """What Raft promises, checked as it happens."""

    def __init__(self):
        self.leaders, self.log, self.grown = {}, [], trio.Event()

    def elected(self, name, term):
        first = self.leaders.setdefault(term, name)
        assert first == name, f"{first} and {name} both lead term {term}"

    def committed(self, name, entries):
        for ours, known in zip(entries, self.log, strict=False):
            assert ours == known, f"{name} has committed {ours} in place of {known}"
        if len(entries) > len(self.log):
            self.log = entries
            self.grown.set()

    async def read(self, node):
        """A read must see all that was committed before it began."""
        known = len(self.log)
        if (entries := await node.read()) is not None:
            assert len(entries) >= known, f"{node.name} read {len(entries)} of {known} entries"


class Node:
    """One server. An entry is `[term, command]`."""

    def __init__(self, host, dispatcher, history, bug):
        self.host, self.dispatcher, self.history, self.bug = host, dispatcher, history, bug
        self.name, self.peers = host.name, [name for name in NODES if name != host.name]
        self.term, self.vote, self.log = json.loads(host.disk.get("state", b"[0, null, []]"))
        self.role, self.commit = "follower", 0
        self.votes, self.next, self.matched = set(), {}, {}
        self.lock = trio.Lock()  # so that nothing acts on a change before it is synced
        self.timeout, self.advanced = 0, trio.Event()
        for kind, handler in {
            RequestVote: self.on_request_vote,
            Vote: self.on_vote,
            Append: self.on_append,
            Appended: self.on_appended,
        }.items():
            dispatcher.handler(kind)(partial(self.receive, handler))

    async def save(self, sync=True):
        self.host.disk["state"] = json.dumps([self.term, self.vote, self.log]).encode()
        if sync:
            await self.host.disk.sync()

    def term_at(self, length):
        return self.log[length - 1][0] if length else 0

    async def receive(self, handler, sender, message):
        async with self.lock:
            if message.term > self.term:  # it is saved with the next vote or entry, if any
                self.term, self.vote, self.role = message.term, None, "follower"
            if message.term == self.term:
                await handler(sender.name, message)
            elif isinstance(message, Append):  # a deposed leader learns of it
                await self.dispatcher.send(sender.name, Appended(self.term, 0))

    # Elections

    def reset_timer(self):
        self.timeout = trio.current_time() + ELECTION * self.host.random.uniform(1, 2)

    async def keep_time(self):
        self.reset_timer()
        while True:
            beat = trio.current_time() + HEARTBEAT  # a candidate may be leading by then
            is_follower = self.role == "follower"
            await trio.sleep_until(self.timeout if is_follower else min(self.timeout, beat))
            async with self.lock:
                if self.role == "leader":
                    self.reset_timer()
                    await self.replicate()
                elif trio.current_time() >= self.timeout:
                    self.reset_timer()
                    await self.stand()

    async def stand(self):
        self.term, self.vote, self.role = self.term + 1, self.name, "candidate"
        self.votes = {self.name}
        await self.save(sync=self.bug != "unsynced-vote")
        for peer in self.peers:
            request = RequestVote(self.term, self.term_at(len(self.log)), len(self.log))
            await self.dispatcher.send(peer, request)

    async def on_request_vote(self, peer, request):
        ours = self.term_at(len(self.log)), len(self.log)
        if self.vote in (None, peer) and (request.last_term, request.length) >= ours:
            self.vote = peer
            self.reset_timer()
            await self.save(sync=self.bug != "unsynced-vote")
            await self.dispatcher.send(peer, Vote(self.term))

    async def on_vote(self, peer, vote):
        self.votes.add(peer)
        if self.role == "candidate" and len(self.votes) > len(NODES) / 2:
            self.host.log(f"leads term {self.term}")
            self.history.elected(self.name, self.term)
            self.role = "leader"
            self.next = dict.fromkeys(self.peers, len(self.log))
            self.matched = dict.fromkeys(self.peers, 0)
            await self.replicate()

    # Replication

    async def replicate(self):
        for peer, start in self.next.items():
            append = Append(self.term, start, self.term_at(start), self.log[start:], self.commit)
            await self.dispatcher.send(peer, append)

    async def on_append(self, peer, append):
        self.role = "follower"
        self.reset_timer()
        start, end = append.start, append.start + len(append.entries)
        if start > len(self.log) or self.term_at(start) != append.previous_term:
            answer = Appended(self.term, 0)
        else:
            if self.log[start:end] != append.entries:
                self.log[start:] = append.entries
                await self.save()
            self.advance(min(append.commit, end))
            answer = Appended(self.term, end)
        await self.dispatcher.send(peer, answer)

    async def on_appended(self, peer, answer):
        if self.role != "leader":
            return
        self.next[peer], self.matched[peer] = answer.length, max(self.matched[peer], answer.length)
        held = sorted([len(self.log), *self.matched.values()])[(len(NODES) - 1) // 2]
        # An older entry on a majority may still be overwritten: the paper's figure 8.
        if self.term_at(held) == self.term or self.bug == "commit-by-counting":
            self.advance(held)

    def advance(self, commit):
        if commit > self.commit:
            self.commit = commit
            self.history.committed(self.name, self.log[:commit])
            self.advanced.set()
            self.advanced = trio.Event()

    # Clients. None means that this node does not lead, or that its entry was overwritten.

    async def write(self, command):
        """Return the log up to this command, once it is committed."""
        async with self.lock:
            if self.role != "leader":
                return None
            self.log.append([self.term, command])
            entries = self.log.copy()
            await self.save()
            await self.replicate()
        while self.commit < len(entries):
            await self.advanced.wait()
        return entries if self.log[: len(entries)] == entries else None

    async def read(self):
        is_current = self.role == "leader" and self.term_at(self.commit) == self.term
        if is_current and self.bug == "stale-read":
            return self.log[: self.commit]
        return await self.write("read")  # which proves that it still leads


async def serve(history, bug, host):
    """A host's program: a node, and a client that uses it."""
    async with (
        host.open_messenger(host.name, listen="0.0.0.0:6800") as m,
        trio.open_nursery() as nursery,
    ):
        dispatcher = Dispatcher(m, {name: f"{name}:6800" for name in NODES})
        node = Node(host, dispatcher, history, bug)
        await nursery.start(dispatcher.serve)
        nursery.start_soon(node.keep_time)
        while True:
            await trio.sleep(host.random.uniform(0, THINK))
            if host.random.random() < 0.5:
                nursery.start_soon(node.write, host.random.randrange(1000))
            else:
                nursery.start_soon(history.read, node)
