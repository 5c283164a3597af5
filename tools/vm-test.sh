#!/bin/sh
# Runs the tests of e2e/vm in a Debian guest, with the .deb in dist/. `make vm-test` runs it.
set -eu
umask 022
cd "$(dirname "$0")/.."

if ! command -v qemu-system-x86_64 >/dev/null; then
	echo "There is no qemu-system-x86_64 on PATH. Install the package qemu-system-x86." >&2
	exit 1
fi

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
payload=$work/payload
cp -R e2e/vm/testdata "$payload"
cp -L .tools/bin/nomad "$payload"
cp dist/caravan_*.deb "$payload/caravan.deb"
dpkg-deb --extract "$payload/caravan.deb" "$work/deb"
"$work/deb/usr/bin/caravan" kernel build --source driver/testdata/puppet.cu --arch x86-64 -o "$payload/puppet.so" "$payload/puppet.nomad.hcl"
go test -vet=off -tags vm -c -o "$payload/vm.test" ./e2e/vm
printf '#!/bin/sh\nexec ./vm.test -test.v -test.timeout=50m\n' >"$payload/run"
chmod +x "$payload/run"
PATH=$PATH:/usr/sbin mke2fs -q -t ext4 -d "$payload" "$work/payload.img" 1G >/dev/null

# The guest has no network card, and what it writes to its disk is thrown away.
guest=.tools/vm
timeout --foreground 1h qemu-system-x86_64 -accel tcg -cpu max -smp 1 -m 3G -nodefaults -nic none -display none -no-reboot -serial stdio \
	-drive file=$guest/root.img,format=raw,if=virtio,snapshot=on \
	-drive file="$work/payload.img",format=raw,if=virtio,readonly=on \
	-kernel $guest/vmlinuz -initrd $guest/initrd.img \
	-append 'root=/dev/vda rw console=ttyS0 quiet panic=-1 mitigations=off no_timer_check nowatchdog systemd.show_status=no systemd.service_watchdogs=no systemd.default_timeout_start_sec=600' \
	</dev/null | tee dist/vm-test.log

tr -d '\r' <dist/vm-test.log | grep -qx PASS
