global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: baton
    authorization: {credentials_file: api-key}
    static_configs: [{targets: ["baton:8000"]}]
