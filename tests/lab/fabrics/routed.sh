# The hosts sit in different VLANs with a router between them.
#   a: rxe1 eth1.100 198.51.100.1/24  --  router (.254 on both)  --  b: rxe1 nic1.200 203.0.113.2/24
build() {
    if [ $HOST = a ]; then
        rxe rxe1 eth1
        vlan eth1 100 198.51.100.1/24
        ip route add 203.0.113.0/24 via 198.51.100.254
        await_gid rxe1 198.51.100.1
    else
        via_switch 1
        ip netns exec switch bash -ec "$(declare -f vlan)
            vlan eth1 100 198.51.100.254/24
            vlan port1 200 203.0.113.254/24
            sysctl -qw net.ipv4.ip_forward=1"
        rxe rxe1 nic1
        vlan nic1 200 203.0.113.2/24
        ip route add 198.51.100.0/24 via 203.0.113.254
        await_gid rxe1 203.0.113.2
    fi
}
