# What the scripts here share. Source it from the checkout's root.

BUILD_TOOLS=('setuptools>=77' 'cmake>=3.25' ninja 'pybind11>=2.13')
PYTHON=python$(cat .python-version)

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
# Some images forbid bytecode files, and each of the tests' processes would then compile torch's Python anew.
unset PYTHONPATH PYTHONDONTWRITEBYTECODE

# new_environment FOLDER [PYTHON]: makes a virtual environment if there is none, and puts it first.
new_environment() {
    [ -x "$1/bin/python" ] || "${2:-$PYTHON}" -m venv "$1"
    PATH=$(cd "$1/bin" && pwd):$PATH
}

# copy_tree FOLDER: the sources alone, so that the checkout's own build is neither used nor replaced.
copy_tree() {
    mkdir "$1"
    git ls-files -z --cached --others --exclude-standard |
        tar --null --files-from - --ignore-failed-read -cf - | tar -C "$1" -xf -
}

# spaCy's makers publish their pipelines outside PyPI. conda-forge has the same ones.
install_spacy_pipelines() {
    if command -v micromamba >/dev/null; then
        micromamba create --quiet --yes --no-deps -p "$scratch/spacy" -c conda-forge "${@/#/spacy-model-}"
        find "$scratch/spacy" -name 'en_core_web_*' -prune -exec \
            cp -r {} "$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')" \;
    else
        for pipeline; do python -m spacy download "$pipeline"; done
    fi
}
