# Two isolated rails on tagged VLANs. Host a has a decoy VLAN on each card,
# so the right GID index is never 0 and differs between the hosts.
#   rxe1  eth1.100  198.51.100.0/24        rxe2  eth2.200  203.0.113.0/24
build() {
    for n in 1 2; do
        rxe rxe$n eth$n
        [ $HOST = b ] || vlan eth$n 9$n 198.18.$n.1/24
    done
    vlan eth1 100 198.51.100.$ME/24
    vlan eth2 200 203.0.113.$ME/24
    await_gid rxe1 198.51.100.$ME
    await_gid rxe2 203.0.113.$ME
}
