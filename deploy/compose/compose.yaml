# Three aggregators behind HAProxy, on PostgreSQL and MinIO. deploy/README.md has the steps.
name: sidelight

x-aggregator: &aggregator
  image: sidelight:0.1.0
  command: [aggregator]
  environment:
    SIDELIGHT_LISTEN: 0.0.0.0:7450
    SIDELIGHT_TOKENS: /etc/sidelight/tokens.toml
    SIDELIGHT_STORE: postgres://sidelight@postgres/sidelight?sslmode=disable
    SIDELIGHT_BLOCKS: s3://sidelight?endpoint=http://minio:9000
    #SIDELIGHT_MASTER: zk://zk1:2181,zk2:2181,zk3:2181/mesos
    PGPASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
    AWS_ACCESS_KEY_ID: sidelight
    AWS_SECRET_ACCESS_KEY: ${MINIO_PASSWORD:?set it in .env}
  volumes: ["./access:/etc/sidelight:ro"]
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  ulimits: &descriptors {nofile: {soft: 65536, hard: 65536}}
  # Each waits for both by itself.
  depends_on: [postgres, minio]
  restart: unless-stopped

services:
  aggregator-1: *aggregator
  aggregator-2: *aggregator
  aggregator-3: *aggregator

  balancer:
    image: haproxy:2.6
    ports: ["7450:7450"]
    environment:
      MAX_CONNECTIONS: 30000
    volumes: ["./haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro"]
    ulimits: *descriptors
    restart: unless-stopped

  postgres:
    image: postgres:15
    environment:
      POSTGRES_USER: sidelight
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
    volumes: ["postgres:/var/lib/postgresql/data"]
    shm_size: 256m
    restart: unless-stopped

  minio:
    image: minio/minio:RELEASE.2025-01-20T14-49-07Z
    # A folder in its data directory is a bucket.
    entrypoint: [sh, -c, "mkdir -p /data/sidelight && exec minio server /data"]
    environment:
      MINIO_ROOT_USER: sidelight
      MINIO_ROOT_PASSWORD: ${MINIO_PASSWORD:?set it in .env}
      MINIO_UPDATE: "off"
    volumes: ["minio:/data"]
    restart: unless-stopped

volumes:
  postgres:
  minio:
