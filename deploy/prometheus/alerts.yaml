# The first three rules expect the scrape job to be named shardkeeper.
groups:
  - name: shardkeeper
    rules:
      - alert: ShardkeeperMissing
        expr: absent(up{job="shardkeeper"})
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: Prometheus has no target in the job shardkeeper.

      - alert: ShardkeeperDown
        expr: up{job="shardkeeper"} == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} does not answer. If it exited, its last log line says why."

      # Through `up`, because a server that is still downloading has no replica to report.
      - alert: ShardkeeperNotServing
        expr: |
          up{job="shardkeeper"} == 1 unless on (job, instance) launcher_replica_ready == 1
            unless on (job, instance) (launcher_worker_ready == 1 unless on (job, instance) launcher_replica_ready)
            unless on (job, instance) launcher_model_state{state=~"ready|unloaded"} == 1
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "No replica of {{ $labels.instance }} serves. /health gives the phase or cause."

      - alert: ShardkeeperRequestsFailing
        expr: |
          sum by (job, instance, model) (rate(launcher_requests_total{outcome=~"failed|unavailable"}[5m]))
            / sum by (job, instance, model) (rate(launcher_requests_total[5m])) > 0.01
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} fails {{ $value | humanizePercentage }} of the requests for {{ $labels.model }}."

      # A drained replica has no such series.
      - alert: ShardkeeperReplicaDown
        expr: launcher_replica_ready == 0 and on (job, instance) launcher_replica_ready == 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Replica {{ $labels.replica }} of {{ $labels.instance }} is down, while others serve."

      - alert: ShardkeeperModelFailed
        expr: launcher_model_state{state="failed"} == 1
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} has given up on {{ $labels.model }}. launcher status says why."

      - alert: ShardkeeperWorkerDown
        expr: launcher_worker_ready == 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Worker {{ $labels.worker }} of {{ $labels.instance }} is not ready."

      - alert: ShardkeeperRepeatedIncidents
        expr: round(sum by (job, instance, cause) (increase(launcher_incidents_total[30m]))) >= 3
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} keeps losing processes: {{ $labels.cause }}. See launcher incidents."

      - alert: ShardkeeperRemedyInForce
        expr: launcher_remedy == 1
        labels:
          severity: warning
        annotations:
          summary: "After a fault, {{ $labels.instance }} runs with {{ $labels.setting }} = {{ $labels.value }}."

      - alert: ShardkeeperReloadFailed
        expr: increase(launcher_reloads_total{outcome="failed"}[15m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "A reload of {{ $labels.instance }} failed. The old config serves, and a restart would read the new one."

      - alert: ShardkeeperStreamsCut
        expr: increase(launcher_lost_requests_total[15m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "Requests to {{ $labels.instance }} were cut off when its router died. The log says why."

      # A key that meets its own limit gets the same status, but the server is not full.
      - alert: ShardkeeperOverloaded
        expr: |
          (
            sum by (job, instance) (rate(launcher_requests_total{outcome="overloaded"}[5m]))
              - sum by (job, instance) (rate(launcher_refusals_total{limit="key.max_requests"}[5m]))
            or sum by (job, instance) (rate(launcher_requests_total{outcome="overloaded"}[5m]))
          ) / sum by (job, instance) (rate(launcher_requests_total[5m])) > 0.01
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} refuses {{ $value | humanizePercentage }} of its requests at server.max_queue."

      - alert: ShardkeeperSlowFirstToken
        expr: |
          histogram_quantile(0.95, sum by (job, instance, le) (rate(launcher_time_to_first_token_seconds_bucket[5m]))) > 10
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "On {{ $labels.instance }}, one request in twenty waits over 10 s for its first token."

      - alert: ShardkeeperCacheTooSmall
        expr: rate(launcher_preemptions_total[5m]) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} keeps preempting requests. Enlarge the cache, or lower shards.max_batch_size."

      # An Xid's series begins at 1, which increase() does not see.
      - alert: ShardkeeperGpuXid
        expr: |
          increase(launcher_gpu_xids_total[15m]) > 0
            or (launcher_gpu_xids_total unless last_over_time(launcher_gpu_xids_total[1h] offset 15m))
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.gpu }} of {{ $labels.instance }} reported Xid {{ $labels.xid }}."

      - alert: ShardkeeperGpuHot
        expr: launcher_gpu_temperature_celsius > 85
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.gpu }} of {{ $labels.instance }} is at {{ $value }} °C."
