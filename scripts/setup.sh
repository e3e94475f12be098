# Sourced by the other scripts: installs what they need.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

die() { echo "$0: $*" >&2; exit 1; }

python3 -c 'import sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null ||
    die "this needs Python 3.10 or later as python3 on PATH"

as_root=() missing=()
apt_install() {
    command -v apt-get >/dev/null || die "install these packages first: $*"
    echo "Installing $*" >&2
    local apt=(${as_root[@]+"${as_root[@]}"} env DEBIAN_FRONTEND=noninteractive)
    apt+=(apt-get -qq -o DPkg::Lock::Timeout=120)
    "${apt[@]}" update >&2 || true  # one broken source need not stop the install
    "${apt[@]}" install -y --no-install-recommends "$@" >/dev/null
}

# A script sets this if its labs are in Docker, or if it needs none.
if [ -z "${without_root:-}" ]; then
    [ "$(uname)" = Linux ] || die "the lab needs Linux namespaces; the demo has --runtime docker"
    if [ "$(id -u)" != 0 ]; then
        command -v sudo >/dev/null || die "the lab needs root; the demo has --runtime docker"
        as_root=(sudo --preserve-env)
    fi
    command -v mmdebstrap >/dev/null || missing+=(mmdebstrap debian-archive-keyring)
    python3 -c 'import ensurepip' 2>/dev/null || missing+=(python3-venv)
    [ ${#missing[@]} = 0 ] || apt_install "${missing[@]}"
fi

install_vm_tools() {
    local wanted=()
    command -v qemu-system-x86_64 >/dev/null || wanted+=(qemu-system-x86)
    command -v ssh-keygen >/dev/null || wanted+=(openssh-client)
    PATH=$PATH:/usr/sbin:/sbin command -v mkfs.ext4 >/dev/null || wanted+=(e2fsprogs)
    [ ${#wanted[@]} = 0 ] || apt_install "${wanted[@]}"
}

# A container engine that the tests start by themselves, and promtool without its server.
install_test_tools() {
    local wanted=()
    for tool in podman runc git; do command -v $tool >/dev/null || wanted+=($tool); done
    command -v docker >/dev/null || wanted+=(docker.io)
    command -v cc >/dev/null || wanted+=(gcc libc6-dev)  # for a SPANK plugin
    [ ${#wanted[@]} = 0 ] || apt_install "${wanted[@]}"
    if ! command -v promtool >/dev/null && [ ! -x .venv/bin/promtool ]; then
        local scratch
        scratch=$(mktemp -d)
        (cd "$scratch" && { apt-get -qq download promtool || apt-get -qq download prometheus; }) \
            2>/dev/null || die "install promtool first"
        dpkg-deb --fsys-tarfile "$scratch"/*.deb | tar -xO ./usr/bin/promtool >"$scratch/promtool"
        install "$scratch/promtool" .venv/bin/
        rm -r "$scratch"
    fi
}

# Usage: install_package [EXTRA]. Does nothing if setup.cfg has not changed since the last time.
install_package() {
    local stamp=".venv/installed-${1:-base}" wanted
    wanted="$PWD $(cksum <setup.cfg)"
    [ "$(cat "$stamp" 2>/dev/null)" != "$wanted" ] || return 0
    echo "Installing slurm-nvl into .venv" >&2
    [ -x .venv/bin/python ] || python3 -m venv .venv
    .venv/bin/python -m pip install --quiet --disable-pip-version-check -e ".${1:+[$1]}" \
        >.venv/pip.log 2>&1 || { cat .venv/pip.log >&2; die "pip failed"; }
    echo "$wanted" | tee .venv/installed-base >"$stamp"
}

# Checks style, types and layers.
lint() {
    .venv/bin/ruff check .
    .venv/bin/ruff format --check .
    .venv/bin/mypy --strict slurm_nvl scripts/drills tests/harness
    .venv/bin/lint-imports
}

# Becomes Python from .venv, as root if need be, with the drills and the harness on its path.
exec_python() {
    # Root is to write nothing here, and without this each program that a test starts would compile.
    .venv/bin/python -m compileall -q slurm_nvl scripts/drills tests/harness
    exec ${as_root[@]+"${as_root[@]}"} env PYTHONDONTWRITEBYTECODE=1 \
        PYTHONPATH="$PWD/scripts:$PWD/tests" .venv/bin/python "$@"
}
