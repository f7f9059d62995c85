# The image of a built binary. In the unpacked tarball: docker build -t sidelight:0.1.0 .

# The base needs a shell, for Marathon's commands and the demo's tasks, and a glibc from 2.17 to 2.33.
# A later glibc starts threads with clone3, which Docker before 20.10.10 refuses.
ARG BASE=almalinux:8-minimal
FROM $BASE
ARG BINARY=bin/sidelight
COPY $BINARY /usr/bin/sidelight
RUN /usr/bin/sidelight --version && mkdir -p -m 700 /var/lib/sidelight && chown 65532:65532 /var/lib/sidelight
USER 65532:65532
EXPOSE 7450
ENTRYPOINT ["/usr/bin/sidelight"]
