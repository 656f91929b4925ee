#!/usr/bin/env bash
# Run Python as it is on Arm or on Windows, from Linux on x86-64:
#
#     tests/other_system.sh arm|windows FOLDER -m pytest tests/kernels
#
# FOLDER gets conda-forge's Python for that system, and that system's wheels. It needs micromamba
# and uv on the PATH, and Debian's qemu-user-static or wine.
set -euo pipefail
system=$1 folder=$(realpath -m "$2")
shift 2

make_python() {  # PLATFORM PACKAGE...
    [ -d "$folder" ] || CONDA_OVERRIDE_GLIBC=2.28 micromamba create --yes --quiet \
        --prefix "$folder" --channel conda-forge --platform "$1" python=3.11 "${@:2}"
}

install_wheels() {  # PLATFORM SITE-PACKAGES
    uv pip install --quiet --python-version 3.11 --python-platform "$1" --target "$folder/$2" \
        --compile-bytecode --reinstall-package propagate-raster "$(dirname "$0")/..[all]" \
        geopandas hypothesis imagecodecs mpmath pytest pytest-xdist rio-cogeo rioxarray scipy
}

case $system in
arm)
    make_python linux-aarch64 sysroot_linux-aarch64=2.28 libstdcxx
    install_wheels aarch64-manylinux_2_28 lib/python3.11/site-packages
    # Python takes this script for its own executable, so its child processes are emulated too.
    cat >"$folder/bin/emulated" <<END
#!/bin/sh
exec qemu-aarch64-static -cpu neoverse-n1 -L "$folder/aarch64-conda-linux-gnu/sysroot" \\
    -E LD_LIBRARY_PATH="$folder/lib" -0 "\$0" "$folder/bin/python3.11" "\$@"
END
    chmod +x "$folder/bin/emulated"
    exec "$folder/bin/emulated" "$@"
    ;;
windows)
    make_python win-64
    install_wheels x86_64-pc-windows-msvc Lib/site-packages
    rm -rf "$folder"/Lib/site-packages/lazrs*  # it needs a library of Windows that Wine 8 lacks
    # Wine's own C library lacks functions that NumPy needs, so take the one that Python brings.
    export WINEPREFIX=$folder/wine WINEDEBUG=-all WINEDLLOVERRIDES="ucrtbase=n,b"
    [ -d "$WINEPREFIX" ] || wine winecfg -v win10
    export WINEPATH=$folder/Library/bin
    wine "$folder/python.exe" "$@" </dev/null 2>&1 | cat  # it needs a pipe, where a file fails
    ;;
esac
