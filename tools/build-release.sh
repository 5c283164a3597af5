#!/bin/sh
# Builds caravan as it was at a commit, with that commit's examples, in the given directory.
set -eu
commit=$1 out=$2
cd "$(dirname "$0")/.."

if ! git cat-file -e "$commit^{commit}" 2>/dev/null; then
	echo "This checkout lacks commit $commit. Fetch its history: git fetch --unshallow" >&2
	exit 1
fi

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
git archive "$commit" | tar -x -C "$work"
go -C "$work" build -buildvcs=false -o caravan ./cmd/caravan
mkdir -p "$out"
cp -R "$work/examples" "$out"
mv "$work/caravan" "$out"
