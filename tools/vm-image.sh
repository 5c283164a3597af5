#!/bin/sh
# Builds the Debian guest of `make vm-test` in the given directory: root.img, vmlinuz and initrd.img.
set -eu
umask 022
out=$1

if [ "$(id -u)" != 0 ] || ! command -v debootstrap >/dev/null; then
	echo "To build the guest, run this as root with the package debootstrap installed." >&2
	exit 1
fi

mkdir -p "$out"
work=$(mktemp -d "$out/build.XXXXXX")
trap 'rm -rf --one-file-system "$work"' EXIT
root=$work/root

# The last three are for bridge networking.
packages=systemd-sysv,udev,dbus,systemd-resolved,linux-image-cloud-amd64,containernetworking-plugins,iproute2,iptables
debootstrap --arch=amd64 --variant=minbase --include=$packages bookworm "$root" >"$work/log" || {
	tail "$work/log" >&2
	exit 1
}
rm -r "$root"/var/cache/apt/archives/*.deb
echo caravan-vm >"$root/etc/hostname"
echo '127.0.0.1 localhost caravan-vm' >"$root/etc/hosts"
ln -sf ../run/systemd/resolve/stub-resolv.conf "$root/etc/resolv.conf"

# Each boot brings its own second disk, whose program runs once the system is up.
mkdir "$root/payload"
cat >"$root/etc/fstab" <<FSTAB
/dev/vda / ext4 defaults 0 0
/dev/vdb /payload ext4 ro,x-systemd.device-timeout=0 0 0
FSTAB
cat >"$root/etc/systemd/system/payload.service" <<UNIT
[Unit]
After=systemd-resolved.service
SuccessAction=poweroff-immediate
FailureAction=poweroff-immediate

[Service]
ExecStart=/payload/run
WorkingDirectory=/payload
StandardOutput=tty
TTYPath=/dev/ttyS0
UNIT
ln -s ../payload.service "$root/etc/systemd/system/multi-user.target.wants/"
ln -s /dev/null "$root/etc/systemd/system/serial-getty@ttyS0.service"

cp "$root"/boot/vmlinuz-* "$out/vmlinuz"
cp "$root"/boot/initrd.img-* "$out/initrd.img"
mke2fs -q -t ext4 -d "$root" "$work/root.img" 4G
mv "$work/root.img" "$out/"
