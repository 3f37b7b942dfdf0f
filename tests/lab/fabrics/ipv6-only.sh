# Peers know each other by IPv4, on the RDMA card itself, but RoCE passes only over IPv6.
#   rxe1 eth1: 198.51.100.0/24 (TCP only) and 2001:db8:1::/64
build() {
    rxe rxe1 eth1
    ip addr add 198.51.100.$ME/24 dev eth1
    ip addr add 2001:db8:1::$ME/64 dev eth1 nodad
    nft "add table ip lab; add chain ip lab in { type filter hook input priority 0; }
        add rule ip lab in udp dport 4791 drop"
    await_gid rxe1 198.51.100.$ME
    await_gid rxe1 2001:db8:1::$ME
}
