#!/bin/sh
# Usage: check_imports.sh NEVER_FAILED WRAPPERS ARCHIVE...
# Fails if the product's archives import anything that is neither wrapped nor listed as never failed.
set -eu

never_failed=$(grep -v '^#' "$1" | grep .)
wrapped=$(nm --portability --defined-only "$2" | sed -n 's/^__wrap_//p')
shift 2

symbols=$(nm --portability --extern-only "$@")
unwrapped=$(printf '%s\n' "$wrapped" "$symbols" | awk '
    $2 == "U" { imported[$1] }
    $2 != "U" { provided[$1] }
    END { for (name in imported) if (!(name in provided)) print name }')

if ! echo "$unwrapped" | grep -qx close; then
    echo "nm shows no imports" >&2
    exit 1
fi
if echo "$unwrapped" | grep -Evx "$never_failed" >&2; then
    echo "Wrap these in tests/faults/, or say in never_failed.txt why they are never failed." >&2
    exit 1
fi
