# Sourced by the other scripts. It sets $root, and keeps .venv in step with requirements/.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv

# Prints the first Python that is 3.11 or newer. PYTHON names one to try first.
find_python() {
  local candidate
  for candidate in "${PYTHON:-}" python3 python python3.13 python3.12 python3.11; do
    if [ -n "$candidate" ] &&
      "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
      echo "$candidate"
      return
    fi
  done
  echo "error: promptwire needs Python 3.11 or newer; set PYTHON to one" >&2
  return 1
}

# install NAME: installs requirements/NAME.txt and this checkout, unless nothing has changed.
install() {
  local name=$1 stamp
  stamp=$(cat "$root/pyproject.toml" "$root"/requirements/{"$name",pins}.txt | cksum)
  stamp="$stamp $root"
  [ "$(cat "$venv/.installed-$name" 2>/dev/null)" != "$stamp" ] || return 0

  echo "Installing requirements/$name.txt into .venv; the first time takes a few minutes." >&2
  "$venv/bin/python" -m pip --version >/dev/null 2>&1 || "$(find_python)" -m venv --clear "$venv"
  (cd "$root" && "$venv/bin/python" -m pip install --quiet --disable-pip-version-check \
    -r "requirements/$name.txt") >&2
  echo "$stamp" >"$venv/.installed-$name"
}

# install_folder NAME PYTHON: installs requirements/NAME.txt, without what it depends on, into
# .engines/NAME, unless nothing has changed. The stamp comes last, so an interrupted run starts over.
install_folder() {
  local folder=$root/.engines/$1 list=$root/requirements/$1.txt stamp
  stamp=$(cksum <"$list")
  [ "$(cat "$folder/stamp" 2>/dev/null)" != "$stamp" ] || return 0

  echo "Installing requirements/$1.txt into .engines/$1" >&2
  rm -rf "$folder"
  "$2" -m pip install --quiet --disable-pip-version-check --no-deps --target "$folder" -r "$list" >&2
  echo "$stamp" >"$folder/stamp"
}
