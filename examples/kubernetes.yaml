# Two workers behind vllm-router. Untested: it has never been applied to a cluster. See docs/fleet.md.
#
# Build both images from the Dockerfile (`--target router` for the second), push them, and put their names below.
apiVersion: v1
kind: Service
metadata: {name: workers}
spec:
  clusterIP: None
  selector: {app: tokmill}
  ports: [{name: http, port: 8000}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: tokmill}
spec:
  serviceName: workers
  replicas: 2
  podManagementPolicy: Parallel
  selector: {matchLabels: {app: tokmill}}
  template:
    metadata: {labels: {app: tokmill}}
    spec:
      # Longer than the pause before SIGTERM plus --shutdown-timeout.
      terminationGracePeriodSeconds: 40
      # Otherwise a Service's name could become a TOKMILL_* or VLLM_* variable.
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, fsGroup: 10001}
      containers:
        - name: tokmill
          image: tokmill
          args: [serve, Qwen/Qwen3-8B, --host, 0.0.0.0, --log-format, json]
          ports: [{name: http, containerPort: 8000}]
          resources: {limits: {nvidia.com/gpu: 1}}
          volumeMounts: [{name: cache, mountPath: /cache}]
          # Up to 30 minutes, for the first download.
          startupProbe: {httpGet: {path: /health, port: http}, periodSeconds: 2, failureThreshold: 900}
          readinessProbe: {httpGet: {path: /health, port: http}, periodSeconds: 5, timeoutSeconds: 3}
          livenessProbe: {httpGet: {path: /health, port: http}, periodSeconds: 10, timeoutSeconds: 5}
          lifecycle: {preStop: {exec: {command: [sleep, "5"]}}}
  volumeClaimTemplates:
    - metadata: {name: cache}
      spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 50Gi}}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: router}
spec:
  selector: {matchLabels: {app: router}}
  template:
    metadata: {labels: {app: router}}
    spec:
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true}
      containers:
        - name: router
          image: tokmill-router
          args: [--host, 0.0.0.0, --port, "8000", --policy, cache_aware,
                 --worker-urls, "http://tokmill-0.workers:8000", "http://tokmill-1.workers:8000"]
          ports: [{name: http, containerPort: 8000}]
          readinessProbe: {httpGet: {path: /health, port: http}, periodSeconds: 5, timeoutSeconds: 3}
---
apiVersion: v1
kind: Service
metadata: {name: router}
spec:
  selector: {app: router}
  ports: [{port: 80, targetPort: http}]
