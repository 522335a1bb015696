# promtool test rules deploy/prometheus/alerts.test.yaml
# Each case lists every alert that fires, so it also shows that the others stay quiet.
rule_files: [alerts.yaml]
evaluation_interval: 1m

tests:
  - name: a healthy server with one crash, a short recovery and bad requests
    interval: 1m
    input_series:
      - { series: 'up{job="shardkeeper", instance="a"}', values: 1x30 }
      - { series: 'launcher_replica_ready{job="shardkeeper", instance="a", replica="0"}', values: 1x10 0 0 1x17 }
      - { series: 'launcher_incidents_total{instance="a", cause="killed", process="shard"}', values: 0x10 1x19 }
      - { series: 'launcher_requests_total{instance="a", outcome="finished"}', values: 0+100x30 }
      - { series: 'launcher_requests_total{instance="a", outcome="invalid"}', values: 0+100x30 }
      - { series: 'launcher_requests_total{instance="a", outcome="failed"}', values: 0+1x30 }
      - { series: 'launcher_requests_total{instance="a", outcome="overloaded"}', values: 0+1x30 }
      - { series: 'launcher_reloads_total{instance="a", outcome="done"}', values: 0x10 1x19 }
      - { series: 'launcher_preemptions_total{instance="a"}', values: 0x10 5x19 }
      - { series: 'launcher_time_to_first_token_seconds_bucket{instance="a", le="10"}', values: 0+99x30 }
      - { series: 'launcher_time_to_first_token_seconds_bucket{instance="a", le="20"}', values: 0+100x30 }
      - { series: 'launcher_time_to_first_token_seconds_bucket{instance="a", le="+Inf"}', values: 0+100x30 }
      - { series: 'launcher_gpu_temperature_celsius{instance="a", gpu="GPU-0"}', values: 70x30 }
    promql_expr_test:
      - { expr: 'count_over_time(ALERTS{alertstate="firing"}[30m])', eval_time: 30m, exp_samples: [] }

  - name: a replica is drained, and a key keeps meeting its own limit
    interval: 1m
    input_series:
      - { series: 'up{job="shardkeeper", instance="a"}', values: 1x30 }
      - { series: 'launcher_replica_ready{job="shardkeeper", instance="a", replica="0"}', values: 1x30 }
      - { series: 'launcher_replica_ready{job="shardkeeper", instance="a", replica="1"}', values: 1x5 stale }
      - { series: 'launcher_requests_total{instance="a", outcome="finished"}', values: 0+50x30 }
      - { series: 'launcher_requests_total{instance="a", outcome="overloaded"}', values: 0+50x30 }
      - { series: 'launcher_refusals_total{instance="a", limit="key.max_requests"}', values: 0+50x30 }
    promql_expr_test:
      - { expr: 'count_over_time(ALERTS{alertstate="firing"}[30m])', eval_time: 30m, exp_samples: [] }

  - name: no target
    interval: 1m
    input_series:
      - { series: 'up{job="other", instance="a"}', values: 0x20 }
    promql_expr_test:
      - expr: &firing count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - { labels: '{alertname="ShardkeeperMissing"}', value: 1 }

  - name: a is down, b has no replica yet, c has lost its only one, and d one of two
    interval: 1m
    input_series:
      - { series: 'up{job="shardkeeper", instance="a"}', values: 0x20 }
      - { series: 'up{job="shardkeeper", instance="b"}', values: 1x20 }
      - { series: 'up{job="shardkeeper", instance="c"}', values: 1x20 }
      - { series: 'up{job="shardkeeper", instance="d"}', values: 1x20 }
      - { series: 'launcher_replica_ready{job="shardkeeper", instance="c", replica="0"}', values: 0x20 }
      - { series: 'launcher_replica_ready{job="shardkeeper", instance="d", replica="0"}', values: 1x20 }
      - { series: 'launcher_replica_ready{job="shardkeeper", instance="d", replica="1"}', values: 0x20 }
      # e has only workers, of which one is down.
      - { series: 'up{job="shardkeeper", instance="e"}', values: 1x20 }
      - { series: 'launcher_worker_ready{job="shardkeeper", instance="e", worker="x"}', values: 1x20 }
      - { series: 'launcher_worker_ready{job="shardkeeper", instance="e", worker="y"}', values: 0x20 }
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - { labels: '{alertname="ShardkeeperDown", instance="a"}', value: 1 }
          - { labels: '{alertname="ShardkeeperNotServing", instance="b"}', value: 1 }
          - { labels: '{alertname="ShardkeeperNotServing", instance="c"}', value: 1 }
          - { labels: '{alertname="ShardkeeperReplicaDown", instance="d"}', value: 1 }
          - { labels: '{alertname="ShardkeeperWorkerDown", instance="e"}', value: 1 }

  - name: all models of a are unloaded, and b has given up on one of two
    interval: 1m
    input_series:
      - { series: 'up{job="shardkeeper", instance="a"}', values: 1x20 }
      - { series: 'up{job="shardkeeper", instance="b"}', values: 1x20 }
      - { series: 'launcher_model_state{job="shardkeeper", instance="a", model="x", state="unloaded"}', values: 1x20 }
      - { series: 'launcher_model_state{job="shardkeeper", instance="a", model="x", state="failed"}', values: 0x20 }
      - { series: 'launcher_model_state{job="shardkeeper", instance="b", model="x", state="ready"}', values: 1x20 }
      - { series: 'launcher_model_state{job="shardkeeper", instance="b", model="y", state="failed"}', values: 1x20 }
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - { labels: '{alertname="ShardkeeperModelFailed", instance="b"}', value: 1 }

  - name: a fails requests, and b has too many
    interval: 1m
    input_series:
      - { series: 'up{job="shardkeeper", instance="a"}', values: 1x20 }
      - { series: 'launcher_replica_ready{job="shardkeeper", instance="a", replica="0"}', values: 1x20 }
      - { series: 'launcher_requests_total{instance="a", outcome="finished"}', values: 0+95x20 }
      - { series: 'launcher_requests_total{instance="a", outcome="unavailable"}', values: 0+5x20 }
      - { series: 'launcher_requests_total{instance="b", outcome="finished"}', values: 0+95x20 }
      - { series: 'launcher_requests_total{instance="b", outcome="overloaded"}', values: 0+5x20 }
      - { series: 'launcher_refusals_total{instance="b", limit="key.max_requests"}', values: 0+1x20 }
      - { series: 'launcher_preemptions_total{instance="b"}', values: 0+1x20 }
      - { series: 'launcher_time_to_first_token_seconds_bucket{instance="b", le="10"}', values: 0+80x20 }
      - { series: 'launcher_time_to_first_token_seconds_bucket{instance="b", le="20"}', values: 0+100x20 }
      - { series: 'launcher_time_to_first_token_seconds_bucket{instance="b", le="+Inf"}', values: 0+100x20 }
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - { labels: '{alertname="ShardkeeperRequestsFailing", instance="a"}', value: 1 }
          - { labels: '{alertname="ShardkeeperOverloaded", instance="b"}', value: 1 }
          - { labels: '{alertname="ShardkeeperCacheTooSmall", instance="b"}', value: 1 }
          - { labels: '{alertname="ShardkeeperSlowFirstToken", instance="b"}', value: 1 }

  - name: faults that the server survives; b has its first Xid, c another, and d only an old one
    interval: 1m
    input_series:
      - { series: 'up{job="shardkeeper", instance="a"}', values: 1x30 }
      - { series: 'launcher_replica_ready{job="shardkeeper", instance="a", replica="0"}', values: 1x30 }
      - { series: 'launcher_incidents_total{instance="a", cause="segfault", process="shard"}', values: 0x20 1 2 3x7 }
      - { series: 'launcher_remedy{instance="a", setting="shards.attention", value="sdpa"}', values: 1x30 }
      - { series: 'launcher_reloads_total{instance="a", outcome="failed"}', values: 0x20 1x9 }
      - { series: 'launcher_lost_requests_total{instance="a"}', values: 0x20 2x9 }
      - { series: 'launcher_gpu_temperature_celsius{instance="a", gpu="GPU-0"}', values: 90x30 }
      - { series: 'launcher_gpu_xids_total{instance="b", gpu="GPU-1", xid="79"}', values: _x25 1x5 }
      - { series: 'launcher_gpu_xids_total{instance="c", gpu="GPU-2", xid="31"}', values: 1x25 2x4 }
      - { series: 'launcher_gpu_xids_total{instance="d", gpu="GPU-3", xid="31"}', values: 1x30 }
    promql_expr_test:
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - { labels: '{alertname="ShardkeeperRepeatedIncidents", instance="a"}', value: 1 }
          - { labels: '{alertname="ShardkeeperRemedyInForce", instance="a"}', value: 1 }
          - { labels: '{alertname="ShardkeeperReloadFailed", instance="a"}', value: 1 }
          - { labels: '{alertname="ShardkeeperStreamsCut", instance="a"}', value: 1 }
          - { labels: '{alertname="ShardkeeperGpuHot", instance="a"}', value: 1 }
          - { labels: '{alertname="ShardkeeperGpuXid", instance="b"}', value: 1 }
          - { labels: '{alertname="ShardkeeperGpuXid", instance="c"}', value: 1 }
