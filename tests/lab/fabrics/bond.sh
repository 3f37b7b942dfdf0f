# One rail over a bond of two cables, which shares out flows by their ports.
#   rxe0  bond0 (eth1, eth2)  198.51.100.0/24
build() {
    modprobe bonding max_bonds=0
    ip -batch - <<END
link add bond0 mtu 4200 type bond mode balance-xor xmit_hash_policy layer3+4 miimon 100
link set eth1 down
link set eth2 down
link set eth1 master bond0
link set eth2 master bond0
addr add 198.51.100.$ME/24 dev bond0
link set bond0 up
END
    rxe rxe0 bond0
    await_gid rxe0 198.51.100.$ME
}
