groups:
  - name: baton
    rules:
      - alert: BatonUnreachable
        expr: absent(baton_gateways{job="baton"})
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "No gateway answers, or the head is lost"}
      - alert: BatonStageDown
        expr: max by (job, model, stage) (baton_replicas{job="baton"}) == 0
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "The {{ $labels.stage }} stage of {{ $labels.model }} has no working replica"}
      - alert: BatonStageShort
        expr: baton_replicas{job="baton"} < baton_min_replicas{job="baton"}
        for: 30m
        labels: {severity: warning}
        annotations: {summary: "The {{ $labels.stage }} stage of {{ $labels.model }} lacks replicas, as for want of a node"}
      - alert: BatonErrors
        expr: >-
          sum by (job, model) (rate(baton_errors_total{job="baton", status=~"5.."}[5m]))
          / sum by (job, model) (rate(baton_requests_total{job="baton"}[5m])) > 0.02
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "{{ $value | humanizePercentage }} of the requests for {{ $labels.model }} fail"}
      - alert: BatonOverloaded
        expr: sum by (job, model) (rate(baton_errors_total{job="baton", status="429"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Requests for {{ $labels.model }} are refused for want of room"}
      - alert: BatonQueueAtLimit
        expr: >-
          sum by (job, model, stage) (baton_queued{job="baton"}) > 0
          and on (job, model, stage) baton_replicas{job="baton"} >= baton_max_replicas{job="baton"}
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "The {{ $labels.stage }} stage of {{ $labels.model }} has a queue, and cannot grow"}
      - alert: BatonRestarts
        expr: increase(baton_restarts_total{job="baton"}[30m]) > 2
        labels: {severity: warning}
        annotations: {summary: "Replicas of the {{ $labels.stage }} stage of {{ $labels.model }} keep dying"}
      - alert: BatonTransfersFail
        expr: sum by (job, model) (rate(baton_failed_transfers_total{job="baton"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Hand-overs of {{ $labels.model }} fail. Check the network between its stages"}
      - alert: BatonBlocksStuck
        expr: >-
          min_over_time(baton_held_blocks{job="baton"}[10m]) > 0
          and max_over_time(baton_running{job="baton"}[10m]) == 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "An idle replica of {{ $labels.model }} holds blocks for a peer that does not answer"}
