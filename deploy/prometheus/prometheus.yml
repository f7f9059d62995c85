rule_files: [alerts.yml]
scrape_configs:
  - job_name: sidelight
    scrape_interval: 30s
    # Leave out the next three keys for an aggregator that has neither TLS nor tokens.
    scheme: https
    tls_config:
      # A copy of the aggregator's certificate, or of its authority's.
      ca_file: sidelight-ca.pem
    authorization:
      # sidelight token prometheus --tokens tokens.toml --rights usage --out sidelight.token
      # Give the file to the user that Prometheus runs as.
      credentials_file: sidelight.token
    static_configs:
      - targets: ["monitor:7450"]
