# Included by the other compose files, and started with `--profile monitoring`.
services:
  prometheus:
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    command: [--config.file=/etc/prometheus/prometheus.yaml, --storage.tsdb.path=/prometheus]
    configs: [{source: api-key, target: /etc/prometheus/api-key}]
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yaml:ro
      - ../helm/files/alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - prometheus:/prometheus
    ports: ["127.0.0.1:9090:9090"]
    restart: unless-stopped

  grafana:
    profiles: [monitoring]
    image: grafana/grafana:12.1.1
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/dashboards/baton.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
    configs:
      - {source: grafana-source, target: /etc/grafana/provisioning/datasources/baton.yaml}
      - {source: grafana-dashboards, target: /etc/grafana/provisioning/dashboards/baton.yaml}
    volumes: ["../helm/files/dashboard.json:/etc/dashboards/baton.json:ro"]
    ports: ["127.0.0.1:3000:3000"]
    restart: unless-stopped

configs:
  api-key:
    content: ${BATON_API_KEY:-none}
  grafana-source:
    content: |
      apiVersion: 1
      datasources: [{name: Prometheus, type: prometheus, access: proxy, url: "http://prometheus:9090", isDefault: true}]
  grafana-dashboards:
    content: |
      apiVersion: 1
      providers: [{name: Baton, options: {path: /etc/dashboards}}]

volumes:
  prometheus:
