#!/bin/sh
# Usage: mutate.sh MUTANT KERNELS OUTPUT
# Writes the kernels with one fault in them. Fails unless exactly one line changes.
set -eu

case $1 in
first_barrier) edit='/the tile is full/ s/__syncthreads();//' ;;
second_barrier) edit='/the tile may be overwritten/ s/__syncthreads();//' ;;
# These remove the checks on stores, each of which follows the same kernel's load.
rows_bound) edit='/(row\.src/,/(row\.dst/ s/if (.* < length)/if (true)/' ;;
transpose_bound) edit='s/\(warp + i < height\) && lane < width/\1/' ;;
general_bound) edit='/= load(/,/ store(/ s/if (.* < args\.items)/if (true)/' ;;
*)
    echo "$0: there is no mutant called $1" >&2
    exit 1
    ;;
esac

sed "$edit" "$2" >"$3"
if [ "$(diff "$2" "$3" | grep -c '^>')" != 1 ]; then
    echo "$0: the pattern for $1 no longer matches one line of $2" >&2
    rm "$3"
    exit 1
fi
