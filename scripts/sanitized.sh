#!/usr/bin/env bash
# usage: scripts/sanitized.sh COMMAND...
# Runs a command, and fails if a sanitizer reports in any process under it. Exit codes alone would
# miss that, since tests kill most of the daemons and clients that they start.
set -euo pipefail
support=$(cd "$(dirname "${BASH_SOURCE[0]}")/../tests/support" && pwd)

# Tests start processes as other users too, and some of those have a /tmp of their own.
reports=$(mktemp -d -p /var/tmp)
trap 'rm -rf "$reports"' EXIT
chmod 1777 "$reports"
for name in lsan tsan; do cp "$support/$name.supp" "$reports/.$name.supp"; done
# GCC 12's runtime misjudges the size of a loaded library's thread-local block, and its leak check
# then crashes.
common="log_path=$reports/report:log_exe_name=1:intercept_tls_get_addr=0"

# The shim of `membroker run` is loaded before the sanitizer's runtime.
export ASAN_OPTIONS="$common:handle_abort=1:handle_sigill=1:verify_asan_link_order=0:${ASAN_OPTIONS:-}"
export LSAN_OPTIONS="suppressions=$reports/.lsan.supp:print_suppressions=0:${LSAN_OPTIONS:-}"
export TSAN_OPTIONS="$common:suppressions=$reports/.tsan.supp:die_after_fork=0:${TSAN_OPTIONS:-}"

status=0
"$@" || status=$?
mapfile -t found < <(grep -lr '^SUMMARY: .*Sanitizer' "$reports")
if ((${#found[@]} > 0)); then
  head -v -n 80 "${found[@]:0:20}"
  echo "sanitizers reported in ${#found[@]} processes:" >&2
  grep -h '^SUMMARY: ' "${found[@]}" | sort | uniq -c | sort -rn >&2
  status=1
fi
exit "$status"
