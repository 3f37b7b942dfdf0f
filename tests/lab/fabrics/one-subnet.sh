# Two cards per host, all four in one subnet on one switch, with strict reverse-path
# filtering and no source routing. `source_routing` is the cure.
#   a: rxe1 eth1 198.51.100.11, rxe2 eth2 .12        b: rxe1 nic1 .21, rxe2 nic2 .22
case $HOST in a) NIC=eth ;; b) NIC=nic ;; esac

build() {
    if [ $HOST = b ]; then
        via_switch 1
        via_switch 2
        ip -n switch link add br0 up type bridge
        printf 'link set %s master br0\n' eth1 eth2 port1 port2 | ip -n switch -batch -
    fi
    sysctl -qw net.ipv4.conf.all.rp_filter=1
    for n in 1 2; do
        rxe rxe$n $NIC$n
        ip addr add 198.51.100.$ME$n/24 dev $NIC$n
        await_gid rxe$n 198.51.100.$ME$n
    done
}

source_routing() {
    for n in 1 2; do
        ip route add 198.51.100.0/24 dev $NIC$n src 198.51.100.$ME$n table 10$n
        ip rule add from 198.51.100.$ME$n table 10$n
        sysctl -qw net.ipv4.conf.$NIC$n.arp_ignore=1 net.ipv4.conf.$NIC$n.arp_announce=2
    done
    ip neigh flush all
}
