# deploy/rpm/build gives this file the staged tree and the two versions.

# The rpm 4.11 of CentOS 7 reads this format, gzip and SHA-256, and cannot read zstd.
%global _rpmformat 4
%global _binary_payload w2.gzdio
%global _binary_filedigest_algorithm 8
# The binary is packed as it is.
%global __os_install_post %{nil}
%global debug_package %{nil}
%global _build_id_links none

Name: sidelight
Version: %{sidelight_version}
Release: 1
Summary: What Apache Mesos tasks really use and what they print
License: Apache-2.0
AutoReqProv: no
Requires: glibc >= %{glibc_version}
Requires(pre): /usr/sbin/groupadd /usr/sbin/useradd coreutils
# From version 4.19 on, rpm makes a package require the groups of its files.
Provides: group(sidelight)

%description
The sidecar for each agent, the aggregator, and the commands that query it.
Neither service is started until it is enabled.

%install
cp -a %{_sourcedir}/staged/. %{buildroot}

%pre -f %{_sourcedir}/setup

%post
if [ -d /run/systemd/system ]; then
  systemctl daemon-reload
  systemctl try-restart sidelight-aggregator.service sidelight-sidecar.service || true
fi

%preun
if [ "$1" = 0 ] && [ -d /run/systemd/system ]; then
  systemctl stop sidelight-sidecar.service sidelight-aggregator.service
  systemctl disable sidelight-sidecar.service sidelight-aggregator.service
fi

%postun
if [ -d /run/systemd/system ]; then
  systemctl daemon-reload
fi

%files
%defattr(-, root, root, -)
/usr/bin/sidelight
/usr/lib/systemd/system/sidelight-*
/usr/share/bash-completion/completions/sidelight
/usr/share/fish/vendor_completions.d/sidelight.fish
/usr/share/zsh/site-functions/_sidelight
%doc /usr/share/doc/sidelight
%dir /etc/sidelight
%config(noreplace) /etc/sidelight/sidecar.toml
# This file may come to hold ZooKeeper's password.
%config(noreplace) %attr(640, root, sidelight) /etc/sidelight/aggregator.toml
