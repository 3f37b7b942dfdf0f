from random import Random

from messenger.protocols.connection import JobEnded

from . import mutation, target


def test_the_fuzz_target_runs_its_seeds():
    random = Random(0)
    for seed in target.seeds():
        target.run(seed)
        target.run(mutation.mutate(seed, random))


def test_a_seed_gets_its_messages_past_every_seal():
    idle = target.User.idle
    for kind in range(len(target.KINDS)):
        script = [(idle, target.User.open), *[(idle, send) for send in target.SENDS[:-1]]]
        seed = target.conversation(kind | target.FEATURES, script)
        user = target.run_connection(seed[0], seed[1:])
        assert user.core.reason == target.REASON and user.messages == 7


def test_a_seed_completes_its_transfers():
    idle = target.User.idle
    for kind in range(len(target.KINDS)):
        script = [(idle, target.User.share), *[(transfer, idle) for transfer in target.TRANSFERS]]
        seed = target.conversation(kind | target.FEATURES, script)
        user = target.run_connection(seed[0], seed[1:])
        assert [ended.failure for ended in user.seen(JobEnded)] == [None] * 4
