#!/bin/sh
# Run a command where there is no network but loopback, and end all that it started when it ends.
# Left to itself, Ray listens on every interface and asks cloud metadata addresses what machine it is on.
set -e
PATH="$PATH:/usr/sbin:/sbin"
[ "$(id -u)" = 0 ] || as_root=--map-root-user
exec unshare ${as_root:-} --net --pid --mount-proc --kill-child sh -c 'ip link set lo up && "$@"' isolated "$@"
