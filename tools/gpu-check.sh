#!/bin/sh
# Builds the folder gpu-check and its archive in the folder that is named. `make gpu-check-pack` runs it.
set -eu
umask 022
limit=50000000
pack=$(realpath -m "$1")/gpu-check
cd "$(dirname "$0")/.."

rm -rf "$pack" "$pack.tar.xz"
go build -trimpath -ldflags='-s -w' -o "$pack/" ./cmd/caravan ./driver/cmd/gpucheck
mv "$pack/gpucheck" "$pack/gpu-check"
strip -o "$pack/nomad" .tools/bin/nomad
cp -R examples "$pack"
chmod -R u=rwX,go=rX "$pack"

# Level 3 takes three times as long, to save 3%.
tar -C "$pack/.." --owner=0 --group=0 --numeric-owner -I 'xz -1 -T0' -cf "$pack.tar.xz" gpu-check
size=$(wc -c <"$pack.tar.xz")
if [ "$size" -gt $limit ]; then
	echo "$pack.tar.xz has $size bytes, which is over the limit of $limit" >&2
	exit 1
fi
echo "$pack.tar.xz has $size bytes"
