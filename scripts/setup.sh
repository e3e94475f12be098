# Sourced by the other scripts: installs what they need.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

die() { echo "$0: $*" >&2; exit 1; }

[ "$(uname)" = Linux ] || die "the lab needs Linux namespaces: run this in a Linux virtual machine"
as_root=()
if [ "$(id -u)" != 0 ]; then
    command -v sudo >/dev/null || die "the lab needs root to make its namespaces: run this as root"
    as_root=(sudo --preserve-env)
fi
python3 -c 'import sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null ||
    die "this needs Python 3.10 or later as python3 on PATH"

missing=()
command -v mmdebstrap >/dev/null || missing+=(mmdebstrap debian-archive-keyring)
python3 -c 'import ensurepip' 2>/dev/null || missing+=(python3-venv)
if [ ${#missing[@]} != 0 ]; then
    command -v apt-get >/dev/null || die "install these packages first: ${missing[*]}"
    echo "Installing ${missing[*]}" >&2
    apt=("${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=120)
    "${apt[@]}" update >&2 || true  # one broken source need not stop the install
    "${apt[@]}" install -y --no-install-recommends "${missing[@]}" >/dev/null
fi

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

# Becomes Python from .venv, as root, with the drills on its path.
exec_python() {
    exec "${as_root[@]}" env PYTHONDONTWRITEBYTECODE=1 PYTHONPATH="$PWD/scripts" \
        .venv/bin/python "$@"
}
