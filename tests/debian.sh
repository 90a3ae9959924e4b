# Installs those packages, unless they are there.
need_debian() {
  if ! dpkg --status "$@" >/dev/null 2>&1; then
    local as_root=$( ((EUID)) && echo sudo)
    $as_root apt-get -qq update
    $as_root env DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends "$@" >/dev/null
  fi
}
