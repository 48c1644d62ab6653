#!/usr/bin/env bash
# Runs as root in the guest that run.sh boots, and nowhere else: it adds users and starts units.
set -euo pipefail
[ "$0" = /root/checks.sh ] || { echo "run.sh runs this in a guest" >&2; exit 2; }

unit=tensorpier@alice
export TPIER_SOCKET=/run/tensorpier/alice/socket
cd /tmp

# The serial port is a terminal, where every save would show its progress.
exec 2> >(cat)

explain() {
    echo "FAILED at line $1"
    journalctl --no-pager --lines=40
}
trap 'explain $LINENO' ERR

passed() { echo "ok: $*"; }
as() { runuser --user "$1" -- "${@:2}"; }
stored() { property NFileDescriptorStore; }
stores_under() { (($(stored) < $1)); }
property() { systemctl show --value --property "$1" $unit.service; }
refused() { ! "$@" 2>refusal && cat refusal; }

eventually() {
    for _ in $(seq 240); do
        "$@" && return
        sleep 0.25
    done
    return 1
}

serves_after() { [ "$(property SubState)" = running ] && [ "$(property MainPID)" != "$1" ]; }

restart_by_signal() {
    local old
    old=$(property MainPID)
    kill "-$1" "$old"
    eventually serves_after "$old"
}

configure() { echo "TPIERD_OPTIONS=$*" >/etc/tensorpier/alice.conf; }

# A .npy file of that many random bytes.
make_tensor() {
    printf '\x93NUMPY\x01\x00\x76\x00%-117s\n' "{'descr': '|u1', 'fortran_order': False, 'shape': ($1,)}"
    head -c "$1" /dev/urandom
}

# The listing, with its versions, and every key's contents.
snapshot() {
    as "$1" tpier ls --json
    for key in small large; do
        as "$1" tpier get $key -o - | sha256sum
    done
}

keys_are_intact() { [ "$(snapshot alice)" = "$expected" ]; }

systemctl --version | head -n 1
for user in alice bob carol; do useradd --create-home $user; done
make_tensor 1000 >small.npy
make_tensor 50000000 >large.npy
mkdir -p /etc/tensorpier /etc/systemd/system/$unit.service.d
printf '[Service]\nWatchdogSec=10\n' >/etc/systemd/system/$unit.service.d/sooner.conf
configure --host-limit 256M --reader bob
systemctl daemon-reload

systemctl enable --quiet --now $unit.socket
[ "$(property ActiveState)" = inactive ]
for key in small large; do as alice tpier put $key $key.npy; done
[ "$(property ActiveState)" = active ]
cmp <(as alice tpier get large -o - | tail -c 50000000) <(tail -c 50000000 large.npy)
passed "the first client starts the hardened system service"

as alice tpier put deleted small.npy
as alice tpier rm deleted
expected=$(snapshot alice)
(($(stored) >= 2))
systemctl restart $unit.service
keys_are_intact
passed "keys survive systemctl restart, and a deleted one stays away"

restart_by_signal KILL
keys_are_intact
passed "keys survive kill -9"

systemctl daemon-reexec
restart_by_signal KILL
keys_are_intact
passed "the store survives systemd's own re-execution"

is_waiting() { (($(as alice tpier clients --json | grep -c '"open"') == 2)); }
as alice tpier get late --wait 120 -o - >late.npy &
waiter=$!
eventually is_waiting
restart_by_signal KILL
as alice tpier put late small.npy
wait $waiter
cmp <(tail -c 1000 late.npy) <(tail -c 1000 small.npy)
as alice tpier rm late
passed "a client waits through kill -9"

before=$(stored)
as alice tpier put pinned small.npy --device pinned
(($(stored) > before))
as alice tpier rm pinned
eventually stores_under $((before + 1))
passed "a segment that is freed leaves the store"

as alice tpier doctor | tee diagnosis
grep -q "pid $(property MainPID), of user alice" diagnosis
passed "tpier doctor finds the daemon behind systemd's socket"

pid=$(property MainPID)
sleep 25
[ "$(property MainPID)" = "$pid" ]
restart_by_signal STOP
keys_are_intact
passed "the watchdog spares an idle daemon, and replaces a stuck one with its keys"

[ "$(snapshot bob)" = "$expected" ]
refused as bob tpier rm small
refused as carol tpier ls
journalctl --unit $unit.service --priority warning..warning | grep 'refusing a client'
passed "a reader reads and cannot write, and a stranger is refused with a warning"

configure --host-limit plenty
refused systemctl restart $unit.service
sleep 5
journalctl --unit $unit.service --priority err..err | grep plenty | tail -n 1
configure --host-limit 256M
eventually serves_after 0
keys_are_intact
passed "a bad option is logged as an error, and the keys wait until it is mended"

pid=$(property MainPID)
as alice tpier stop
eventually serves_after "$pid"
[ "$(as alice tpier ls --json)" = '[]' ]
passed "tpier stop drops the keys"

as alice tpier put small small.npy
systemctl stop $unit.service
[ "$(stored)" = 0 ]
passed "systemctl stop frees the store"

unset TPIER_SOCKET
XDG_RUNTIME_DIR=/run/user/$(id -u carol)
export XDG_RUNTIME_DIR
systemctl start "user@$(id -u carol).service"
as carol systemctl --user enable --quiet --now tensorpier.socket
for key in small large; do as carol tpier put $key $key.npy; done
as carol systemctl --user --quiet is-active tensorpier.service
expected=$(snapshot carol)
as carol systemctl --user restart tensorpier.service
[ "$(snapshot carol)" = "$expected" ]
passed "the user service listens on the default socket, and keeps its keys over a restart"

echo "all checks passed"
