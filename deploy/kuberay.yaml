# Needs the KubeRay operator, a Secret named shardkeeper, and your own image; see docs/deployment.md.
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
        # Longer than supervisor.drain_delay and supervisor.drain_timeout together.
        terminationGracePeriodSeconds: 90
        securityContext: &user {runAsNonRoot: true, runAsUser: 10001, runAsGroup: 10001, fsGroup: 10001}
        containers:
          # The operator's own probes need Ray's dashboard agent, which the image lacks.
          - name: ray
            image: shardkeeper
            imagePullPolicy: IfNotPresent
            # Ray starts only with a token. The launcher needs it too, so it is given to each container by hand.
            env: &env
              - {name: RAY_AUTH_MODE, value: token}
              - name: RAY_AUTH_TOKEN
                valueFrom: {secretKeyRef: {name: shardkeeper, key: ray-token}}
              - {name: LAUNCHER_URL, value: "http://localhost:8000"}  # for commands that are run in the head
              - name: HF_TOKEN
                valueFrom: {secretKeyRef: {name: shardkeeper, key: hf-token, optional: true}}
            # The launcher needs Ray until it has drained.
            lifecycle:
              preStop:
                exec:
                  command: [sh, -c, "while grep -qsa '/[l]auncher.run' /proc/[0-9]*/cmdline; do sleep 1; done"]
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
            env: *env
            ports:
              - {name: http, containerPort: 8000}
              - {name: grpc, containerPort: 8001}
            # No readiness probe: nodes join through this pod before it can serve.
            livenessProbe:
              httpGet: {path: /livez, port: http}
              initialDelaySeconds: 30
              timeoutSeconds: 5
              failureThreshold: 9
            resources:
              limits: {cpu: "2", memory: 4Gi}
            volumeMounts:
              - {name: tmp, mountPath: /tmp}
              - {name: shm, mountPath: /dev/shm}
              - {name: config, mountPath: /etc/shardkeeper, readOnly: true}
              - {name: api-key, mountPath: /run/secrets/shardkeeper, readOnly: true}
              - {name: data, mountPath: /data}
        volumes:
          # The history of incidents is in /data/state. With a persistentVolumeClaim here, it outlives the pod.
          - {name: data, emptyDir: {}}
          - {name: tmp, emptyDir: {}}
          - {name: shm, emptyDir: {medium: Memory}}
          - {name: config, configMap: {name: shardkeeper-cluster}}
          - name: api-key
            secret: {secretName: shardkeeper, defaultMode: 0440, items: [{key: api-key, path: api-key}]}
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
              env: *env
              readinessProbe: {tcpSocket: {port: 6700}}
              livenessProbe: {tcpSocket: {port: 6700}, initialDelaySeconds: 60}
              resources:
                limits: {cpu: "4", memory: 24Gi, nvidia.com/gpu: 1}
              volumeMounts:
                - {name: data, mountPath: /data}
          volumes:
            - {name: data, emptyDir: {}}  # for the model, which each node downloads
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
