# From the repository's root: docker build -f deploy/Dockerfile -t sidelight:0.1.0 .
# deploy/tarball/Dockerfile makes the image from a binary that is already built.

# Both have glibc 2.31. From 2.34 on it starts threads with clone3, which Docker before 20.10.10 refuses.
ARG BUILDER=rust:1.95-bullseye
ARG BASE=debian:bullseye-slim

FROM $BUILDER AS build
WORKDIR /src
COPY . .
RUN cargo build --release --locked -p sidelight

# Marathon's commands and the demo's tasks need a shell.
FROM $BASE
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /src/target/release/sidelight /usr/bin/sidelight
RUN /usr/bin/sidelight --version && mkdir -p -m 700 /var/lib/sidelight && chown 65532:65532 /var/lib/sidelight
USER 65532:65532
EXPOSE 7450
ENTRYPOINT ["/usr/bin/sidelight"]
