#!/usr/bin/env bash
# Boots Debian 12 in qemu with the build installed, and runs checks.sh there under a real systemd.
# It needs root. The base system is kept in the build directory for the next run.
set -euo pipefail

here=$(dirname "$(realpath "$0")")
build=${TPIER_BUILD_DIR:-$here/../../build}
base=$build/guest-base
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

if [ ! -d "$base" ]; then
    packages=(systemd systemd-sysv udev dbus libpam-systemd linux-image-cloud-amd64 libuv1
              libjansson4 libpng16-16)
    rm -rf "$base.partial"
    debootstrap --variant=minbase --include="$(IFS=,; echo "${packages[*]}")" bookworm \
        "$base.partial" >"$build/guest-base.log"
    mv "$base.partial" "$base"
fi

root=$work/root
cp -a "$base" "$root"
meson install -C "$build" --no-rebuild --quiet --destdir "$root"
install "$here/checks.sh" "$root/root/checks.sh"
cat >"$root/etc/systemd/system/checks.service" <<'UNIT'
[Unit]
Requires=multi-user.target
After=multi-user.target
SuccessAction=poweroff-force
FailureAction=poweroff-force

[Service]
Type=oneshot
ExecStart=/root/checks.sh
StandardOutput=file:/dev/ttyS1
UNIT
mke2fs -q -t ext4 -d "$root" "$work/disk" 2G >/dev/null

timeout 900 qemu-system-x86_64 -accel tcg -m 1G -nic none -display none -no-reboot \
    -serial "file:$build/guest-console.log" -serial "file:$work/report" \
    -drive "file=$work/disk,format=raw,if=virtio" -kernel "$base/vmlinuz" -initrd "$base/initrd.img" \
    -append 'root=/dev/vda rw console=ttyS0 panic=-1 systemd.unit=checks.service'

tr -d '\r' <"$work/report"
grep -q '^all checks passed' "$work/report"
