#!/usr/bin/env bash
# Runs deploy/hosts.yaml for real: `ray up`, a request across two hosts, `serve deploy`, `ray down`.
#
#     benchmarks/cluster/ray_up.sh MODEL_FOLDER
#
# Needs root, sshd, rsync, curl and iproute2, and the development environment first on PATH. The
# operator's machine and both hosts each get their own network, processes, /tmp and home, with no
# route out. So pip finds no index there, and each host's venv starts with links to our packages.
set -euo pipefail
export PATH="$PATH:/usr/sbin:/sbin"
head_ip=10.77.0.2 worker_ip=10.77.0.3

prepare_host() {
    local home=$work/$1/home venv=$work/$1/home/tandem/venv ours entry
    ours=$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
    mkdir -p "$home/.config/pip"
    cp -rL "$model" "$home/model"
    printf '[global]\nno-index = true\n' >"$home/.config/pip/pip.conf"
    python -m venv --without-pip "$venv"
    for entry in "$ours"/*; do
        [[ ${entry##*/} == *tandem* ]] || ln -s "$entry" "$venv"/lib/python*/site-packages/
    done
    for entry in pip ray serve; do
        sed '1c#!/tmp/home/tandem/venv/bin/python' "$(command -v $entry)" >"$venv/bin/$entry"
        chmod +x "$venv/bin/$entry"
    done
    cp "$work/laptop/key.pub" "$work/$1/authorized_keys"
    ssh-keygen -q -t ed25519 -N '' -f "$work/$1/host_key"
}

prepare_laptop() {
    local clone=$work/laptop/clone
    mkdir -p "$clone" "$work/laptop/home/.config/tandem"
    pip wheel --quiet --no-deps --wheel-dir "$clone/dist" .
    cp -r deploy constraints.txt "$clone"
    ssh-keygen -q -t ed25519 -N '' -f "$work/laptop/key"
    python -c 'import secrets; print(f"TANDEM_API_KEY={secrets.token_hex(16)}")' \
        >"$work/laptop/home/.config/tandem/secrets.env"
    sed -i "s/HEAD_IP/$head_ip/; s/WORKER_IPS/$worker_ip/; s/SSH_USER/root/; s|SSH_KEY_FILE|/tmp/key|
        s/install cuda/install cpu/" "$clone/deploy/hosts.yaml"
    sed -i 's|model: .*|model: ~/model|; s/device: cuda/device: cpu/' "$clone"/deploy/{tandem,serve}.yaml
    echo '      served-model-name: updated' >>"$clone/deploy/serve.yaml"
}

boot() {
    ip netns add "$1"
    ip link add "$1" type veth peer name eth0 netns "$1"
    ip link set "$1" master switch up
    ip -n "$1" address add "$2/24" dev eth0
    ip -n "$1" link set eth0 up
    ip -n "$1" link set lo up
    ip netns exec "$1" unshare --pid --fork --mount-proc bash -ec "
        mount --bind $work/$1 /tmp
        mount -t tmpfs tmpfs /dev/shm
        $(command -v sshd) -D -f /dev/null -h /tmp/host_key -E /tmp/sshd.log -o UsePAM=yes \
            -o AuthorizedKeysFile=/tmp/authorized_keys -o StrictModes=no -o ListenAddress=$2 &
        wait" &
}

run_on() { ssh -q -i /tmp/key -o StrictHostKeyChecking=no "root@$1" "${@:2}"; }
api() { curl -fsS -m 60 -H "Authorization: Bearer $TANDEM_API_KEY" "http://$head_ip:8000$1" "${@:2}"; }
list_processes() { run_on "$1" ps -eo stat=,comm= | grep -Ev '^Z|bash|ssh|ps$' || true; }

timed() {
    local began=$SECONDS
    "${@:2}" >>/tmp/commands.log 2>&1 || { tail -n 40 /tmp/commands.log && echo "$1 failed" && exit 1; }
    echo "$1: $((SECONDS - began)) s"
}

check_request() {
    local text
    text="$(printf 'Paris is a large city on the Seine. %.0s' {1..12})Which country is it in?"
    api /v1/chat/completions -H 'Content-Type: application/json' -w '\n%{time_total} s\n' -d '{
        "messages": [{"role": "user", "content": "'"$text"'"}], "temperature": 0, "max_tokens": 16}'
    api /cluster | python -c '
import json, sys
print(places := {actor["role"]: actor["node"] for actor in json.load(sys.stdin)["actors"]})
assert len(set(places.values())) == 2'
    sleep 2
    api /metrics | grep -E '^tandem:kv_transfer_bytes_total.* [1-9]'
}

update() {
    ray exec deploy/hosts.yaml 'serve deploy ~/tandem/deploy/serve.yaml'
    for _ in {1..240}; do
        api /v1/models | grep '"updated"' && api /cluster | grep '"role":"prefill".*"role":"decode"' && return
        sleep 1
    done
    return 1
}

down() {
    local left
    timed 'stop' ray exec deploy/hosts.yaml '~/tandem/deploy/node.sh stop'
    timed 'ray down' ray down --yes deploy/hosts.yaml
    left=$(list_processes $head_ip && list_processes $worker_ip)
    echo "Processes left: ${left:-none}"
    [[ -z $left ]]
}

run_scenario() {
    mount -t tmpfs tmpfs /run
    mkdir /run/sshd
    sed 's|^\(root:.*\):/root:|\1:/tmp/home:|' /etc/passwd >/run/passwd
    mount --bind /run/passwd /etc/passwd
    ip link set lo up
    ip link add switch up type bridge
    ip address add 10.77.0.1/24 dev switch
    boot head $head_ip
    boot worker $worker_ip
    until [[ -e $work/head/sshd.log && -e $work/worker/sshd.log ]]; do sleep 0.2; done
    mount --bind "$work/laptop" /tmp
    cd /tmp/clone
    export HOME=/tmp/home RAY_USAGE_STATS_ENABLED=0
    source ~/.config/tandem/secrets.env

    timed 'ray up' ray up --yes deploy/hosts.yaml
    check_request
    [[ $(curl -s -o /dev/null -w '%{http_code}' "http://$head_ip:8000/v1/models") == 401 ]]
    timed 'serve deploy' update
    check_request
    down
    timed 'ray up again' ray up --yes deploy/hosts.yaml
    check_request
    down
}

if [[ $$ == 1 ]]; then
    work=$1
    run_scenario
else
    model=$(realpath "${1:?name the folder of a chat model}") script=$(realpath "$0")
    if [[ $(command -v ray) != /* || $(command -v ray) == /tmp/* ]]; then
        echo 'Put the environment on PATH by its full path, outside /tmp: each machine has its own.' >&2
        exit 2
    fi
    cd "$(dirname "$script")/../.."
    work=$(mktemp -d)
    echo "The machines' files are in $work, and stay there if a step fails."
    prepare_laptop
    prepare_host head
    prepare_host worker
    env -i PATH="$PATH" LANG=C.UTF-8 unshare --net --pid --fork --kill-child --mount-proc \
        bash "$script" "$work" </dev/null
    rm -r "$work"
fi
