# One iWARP rail and one RoCE rail.
#   siw1  eth1  198.51.100.0/24        rxe2  eth2.200  203.0.113.0/24
build() {
    ip addr add 198.51.100.$ME/24 dev eth1
    siw siw1 eth1
    rxe rxe2 eth2
    vlan eth2 200 203.0.113.$ME/24
    await_gid rxe2 203.0.113.$ME
}
