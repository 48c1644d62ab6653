#!/bin/sh
# Usage: mutate.sh MUTANT OUTPUT SOURCE...
# Joins the kernels' sources, each after those that it includes, with one fault in them. Fails
# unless exactly one line changes.
set -eu

mutant=$1
output=$2
shift 2

case $mutant in
transpose_barrier) edit='/the tile is full/ s/__syncthreads();//' ;;
lines_barrier) edit='/the lines are located/ s/__syncthreads();//' ;;
image_barrier) edit='/the image is complete/ s/__syncthreads();//' ;;
transpose_bound) edit='/in the destination \*/ s/exists(row, column)/true/' ;;
source_bound) edit='s/if (corner.src >= .*)/if (true)/' ;;
row_bound) edit='s/ && bytes_left >= VECTOR_BYTES//' ;;
channels_bound) edit='s/if (item >= args.items)/if (false)/' ;;
strided_bound) edit='/and so was loaded/ s/if (.* < work.end)/if (true)/' ;;
*)
    echo "$0: there is no mutant called $mutant" >&2
    exit 1
    ;;
esac

joined=$(sed -e '/^#pragma once/d' -e '/^#include ".*\.cuh"/d' "$@")
printf '%s\n' "$joined" | sed "$edit" >"$output"
if [ "$(printf '%s\n' "$joined" | diff - "$output" | grep -c '^>')" != 1 ]; then
    echo "$0: the pattern for $mutant no longer matches one line of the kernels" >&2
    rm "$output"
    exit 1
fi
