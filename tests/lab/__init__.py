"""Two emulated hosts with real verbs (Soft-RoCE and siw), VLANs and three cables between them.

    with machine.open_lab() as lab:         # in pytest, the `lab` fixture
        lab.fabric("vlans")                 # fabrics/vlans.sh, in place of the former fabric
        lab.a.sh("blackhole eth1")          # a shell that has the fabric's functions
        job = lab.b.start(serve, 6800)      # a module-level function, plain or async
        job.receive()                       # ... what it passed to tests.lab.guest.send
        job.result()

The guests run a copy of the source that is taken at boot. Python is some 50 times slower there.
"""
