# Sourced by the other scripts: `install FOLDER PIP-ARGUMENTS...` makes a virtual environment once.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

install() {
    local folder=$root/$1
    shift
    local stamp
    stamp=$folder/installed-$(echo "$@" | cat - "$root/pyproject.toml" | cksum | cut -d' ' -f1)
    [ -e "$stamp" ] && return
    echo "Installing into $folder ..." >&2
    [ -x "$folder/bin/pip" ] || "${PYTHON:-python3}" -m venv "$folder"
    (cd "$root" && "$folder/bin/pip" install --quiet --disable-pip-version-check "$@") >&2
    touch "$stamp"
}
