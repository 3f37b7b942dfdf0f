# Functions for every fabric and every script. Host a is .1 and host b is .2.
# A fabric is a file that defines `build`. eth0 is management, 192.0.2.0/24, with no RDMA.
case $HOST in a) ME=1 PEER=2 ;; b) ME=2 PEER=1 ;; esac

# vlan PARENT ID ADDRESS
vlan() {
    ip -batch - <<END
link add link $1 name $1.$2 type vlan id $2
addr add $3 dev $1.$2
link set $1.$2 up
END
}

# rxe NAME NETDEV: Soft-RoCE goes on the parent, and its VLANs then show in the GID table
rxe() { rdma link add $1 type rxe netdev $2; open_nodes; }

# siw NAME NETDEV
siw() { rdma link add $1 type siw netdev $2; open_nodes; }

open_nodes() { chmod 666 /dev/infiniband/*; }  # as udev would

# gid_index DEVICE ADDRESS
gid_index() { ibv_devinfo -v -d $1 | sed -n "s/.*GID\[ *\([0-9]*\)\]:\s*\(::ffff:\)\?$2,.*/\1/p"; }

# await_gid DEVICE ADDRESS: a row appears a moment after its address
await_gid() {
    for _ in {1..100}; do
        [ -z "$(gid_index $1 $2)" ] || return 0
        sleep 0.1
    done
    echo "$1 has no GID for $2"
    return 1
}

# via_switch N: cable N ends in the namespace "switch"; this host reaches it as nicN <-> portN
via_switch() {
    [ -e /run/netns/switch ] || ip netns add switch
    ip -batch - <<END
link set eth$1 netns switch
link add nic$1 mtu 4200 type veth peer name port$1 mtu 4200 netns switch
link set nic$1 up
END
    ip -n switch -batch - <<END
link set eth$1 up
link set port$1 up
END
}

# blackhole NETDEV: lose all that arrives there, with the link still up
blackhole() {
    nft "add table netdev lab
        add chain netdev lab $1 { type filter hook ingress device $1 priority 0; policy drop; }"
}

# block_roce: lose RoCE v2 on every card, and let all else pass
block_roce() {
    nft "add table inet roce; add chain inet roce in { type filter hook input priority 0; }
        add rule inet roce in udp dport 4791 drop"
}

# heal: undo blackhole and block_roce
heal() {
    nft "add table netdev lab; delete table netdev lab; add table inet roce; delete table inet roce"
}

tear_down() {
    local path name setting
    for path in /sys/class/infiniband/*; do
        [ ! -e $path ] || rdma link delete ${path##*/}
    done
    if [ -e /run/netns/switch ]; then
        for name in eth1 eth2; do ip -n switch link set $name netns 1 2>/dev/null || true; done
    fi
    for path in /sys/class/net/*/; do
        name=${path%/}; name=${name##*/}
        case $name in lo | eth[012]) ;; *) [ ! -e $path ] || ip link delete $name ;; esac
    done
    ip -all netns delete
    [ ! -e /sys/module/nf_tables ] || nft flush ruleset
    for name in eth0 eth1 eth2; do
        echo "link set $name down"
        echo "addr flush dev $name"
        echo "link set $name mtu 1500"
    done | ip -batch -
    printf 'qdisc del dev %s root\n' eth0 eth1 eth2 | tc -force -batch - 2>/dev/null || true
    for family in -4 -6; do
        printf 'rule flush\nrule add priority 32766 table main\n' | ip $family -batch -
    done
    ip rule add priority 32767 table default
    for path in /proc/sys/net/ipv4/conf/*; do
        for setting in rp_filter arp_ignore arp_announce arp_filter accept_local forwarding; do
            echo 0 >$path/$setting
        done
    done
}

# use_fabric NAME
use_fabric() {
    [ ! -e /run/fabric ] || tear_down
    ln -sf "${BASH_SOURCE%/*}/$1.sh" /run/fabric
    . /run/fabric
    # With no duplicate detection, IPv6 addresses and their GIDs are there at once.
    for path in /proc/sys/net/ipv6/conf/*; do echo 0 >$path/accept_dad; done
    ip -batch - <<END
addr add 192.0.2.$ME/24 dev eth0
link set eth0 up
link set eth1 mtu 4200 up
link set eth2 mtu 4200 up
END
    build
}
