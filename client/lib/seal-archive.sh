#!/bin/sh
# Usage: seal-archive.sh OUTPUT INPUT OBJCOPY AR CC...
# Links an archive into one object and makes its hidden symbols local, so that the static library
# exports what the shared one does, and its internal names cannot clash with a program's.
set -eu
output=$1 input=$2 objcopy=$3 ar=$4
shift 4

"$@" -r -nostdlib -o "$output.o" -Wl,--whole-archive "$input"
"$objcopy" --localize-hidden "$output.o"
rm -f "$output"
"$ar" rcsD "$output" "$output.o"
rm "$output.o"
