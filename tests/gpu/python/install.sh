#!/usr/bin/env bash
# usage: install.sh WHEEL FOLDER
# Installs the wheel in a new virtual environment that also sees python3's own packages, and prints
# the path of its Python.
set -euo pipefail

python3 -m venv --clear --without-pip "$2"
python=$2/bin/python
python3 -m pip --python "$python" install --quiet --disable-pip-version-check --no-index "$1" >&2
# Unlike --system-site-packages, this works when python3 is itself in a virtual environment.
python3 -c 'import site
print("import site; [*map(site.addsitedir, %r)]" % site.getsitepackages())' \
  >"$("$python" -c 'import site; print(site.getsitepackages()[0])')/frameworks.pth"
echo "$python"
