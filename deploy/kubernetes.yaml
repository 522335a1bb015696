# Needs a Secret named shardkeeper, and your own image; see docs/deployment.md.
apiVersion: v1
kind: ConfigMap
metadata:
  name: shardkeeper
data:
  config.toml: |
    [model]
    id = "Qwen/Qwen3-8B"

    [shards]
    device = "cuda"

    [server]
    http_port = 8000  # the image's 80 needs a privilege on some runtimes
    api_key_file = "/run/secrets/shardkeeper/api-key"

    [supervisor]
    drain_delay = 10  # requests keep coming until every node has heard that the pod is stopping
    drain_timeout = 60
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: shardkeeper
spec:
  replicas: 1
  progressDeadlineSeconds: 7200
  # The new pod is ready before the old one stops, so a rollout needs a free GPU.
  strategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  selector:
    matchLabels:
      app.kubernetes.io/name: shardkeeper
  template:
    metadata:
      labels:
        app.kubernetes.io/name: shardkeeper
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      # Longer than drain_delay and drain_timeout together.
      terminationGracePeriodSeconds: 90
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      tolerations:
        - key: nvidia.com/gpu
          operator: Exists
          effect: NoSchedule
      containers:
        - name: shardkeeper
          image: shardkeeper
          imagePullPolicy: IfNotPresent
          args: [/etc/shardkeeper/config.toml]
          env:
            - name: LAUNCHER_URL  # for commands that are run in the pod
              value: http://localhost:8000
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef:
                  name: shardkeeper
                  key: hf-token
                  optional: true
          ports:
            - name: http
              containerPort: 8000
            - name: grpc
              containerPort: 8001
          # /livez answers while the model loads, and the launcher ends a start that stalls,
          # so this need not grow with the model.
          startupProbe:
            httpGet:
              path: /livez
              port: http
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 60
          # Slower than supervisor.stall_timeout, so that the launcher gets to replace a hung router first.
          livenessProbe:
            httpGet:
              path: /livez
              port: http
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 9
          # A pod stays in the Service through a short recovery, in which requests wait and do not fail.
          readinessProbe:
            httpGet:
              path: /health
              port: http
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests:
              cpu: "4"
              memory: 24Gi
            limits:
              memory: 24Gi
              nvidia.com/gpu: 1
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: config
              mountPath: /etc/shardkeeper
              readOnly: true
            - name: api-key
              mountPath: /run/secrets/shardkeeper
              readOnly: true
            - name: data
              mountPath: /data
            - name: tmp
              mountPath: /tmp
            - name: shm
              mountPath: /dev/shm
      volumes:
        - name: config
          configMap:
            name: shardkeeper
        - name: api-key
          secret:
            secretName: shardkeeper
            defaultMode: 0440
            items:
              - key: api-key
                path: api-key
        # Holds the model, and the history of incidents in /data/state. This one outlives a container, but not the pod.
        # With a persistentVolumeClaim here, a new pod keeps both.
        - name: data
          emptyDir: {}
        - name: tmp
          emptyDir: {}
        - name: shm
          emptyDir:
            medium: Memory
            sizeLimit: 1Gi
---
apiVersion: v1
kind: Service
metadata:
  name: shardkeeper
  labels:
    app.kubernetes.io/name: shardkeeper
spec:
  selector:
    app.kubernetes.io/name: shardkeeper
  ports:
    - name: http
      port: 80
      targetPort: http
    - name: grpc
      port: 81
      targetPort: grpc
