# Needs the KubeRay operator, the Secret of kubernetes.yaml, and your own image; see docs/cluster.md.
apiVersion: v1
kind: ConfigMap
metadata:
  name: shardkeeper-cluster
data:
  config.toml: |
    [model]
    id = "Qwen/Qwen3-8B"
    max_context = 16384

    [shards]
    device = "cuda"
    tensor_parallel = 1
    replicas = 2  # named, so that the launcher waits for nodes that have yet to join

    [server]
    http_port = 8000
    api_key_file = "/run/secrets/shardkeeper/api-key"

    [cluster]
    ray_address = "auto"
---
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: shardkeeper
spec:
  headGroupSpec:
    rayStartParams:
      num-cpus: "0"
      include-dashboard: "false"
      disable-usage-stats: "true"
    template:
      metadata:
        labels:
          shardkeeper/role: launcher
      spec:
        shareProcessNamespace: true  # Ray knows a driver by its pid
        securityContext: &user {runAsNonRoot: true, runAsUser: 10001, runAsGroup: 10001, fsGroup: 10001}
        containers:
          # The operator's own probes need Ray's dashboard agent, which the image lacks.
          - name: ray
            image: shardkeeper
            imagePullPolicy: IfNotPresent
            readinessProbe: {tcpSocket: {port: 6379}}
            livenessProbe: {tcpSocket: {port: 6379}, initialDelaySeconds: 60}
            resources:
              limits: {cpu: "1", memory: 4Gi}
            volumeMounts:
              - {name: tmp, mountPath: /tmp}
              - {name: shm, mountPath: /dev/shm}
          - name: launcher
            image: shardkeeper
            imagePullPolicy: IfNotPresent
            args: [/etc/shardkeeper/config.toml]
            ports:
              - {name: http, containerPort: 8000}
              - {name: grpc, containerPort: 8001}
            # No readiness probe: nodes join through this pod before it can serve.
            livenessProbe: {httpGet: {path: /livez, port: http}, initialDelaySeconds: 30, failureThreshold: 9}
            resources:
              limits: {cpu: "2", memory: 4Gi}
            volumeMounts:
              - {name: tmp, mountPath: /tmp}
              - {name: shm, mountPath: /dev/shm}
              - {name: config, mountPath: /etc/shardkeeper, readOnly: true}
              - {name: api-key, mountPath: /run/secrets/shardkeeper, readOnly: true}
        volumes:
          - {name: tmp, emptyDir: {}}
          - {name: shm, emptyDir: {medium: Memory}}
          - {name: config, configMap: {name: shardkeeper-cluster}}
          - {name: api-key, secret: {secretName: shardkeeper, defaultMode: 0440}}
  workerGroupSpecs:
    - groupName: gpus
      replicas: 2
      minReplicas: 2
      maxReplicas: 2
      rayStartParams:
        node-manager-port: "6700"
        object-store-memory: "100000000"  # no data goes through it
      template:
        spec:
          securityContext: *user
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: ray
              image: shardkeeper
              imagePullPolicy: IfNotPresent
              readinessProbe: {tcpSocket: {port: 6700}}
              livenessProbe: {tcpSocket: {port: 6700}, initialDelaySeconds: 60}
              resources:
                limits: {cpu: "4", memory: 24Gi, nvidia.com/gpu: 1}
---
apiVersion: v1
kind: Service
metadata:
  name: shardkeeper-cluster
spec:
  selector:
    shardkeeper/role: launcher
  ports:
    - {name: http, port: 80, targetPort: http}
    - {name: grpc, port: 81, targetPort: grpc}
