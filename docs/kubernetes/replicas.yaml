apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: warmline
spec:
  serviceName: replicas
  replicas: 2  # haproxy.cfg has lines for 8
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: warmline}
  template:
    metadata:
      labels: {app: warmline}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 150  # more than --shutdown-timeout
      containers:
        - name: warmline
          image: warmline
          args: [Qwen/Qwen3-8B, --config, /config/warmline.toml, --shutdown-timeout, "120",
                 --kv-offloading-size, "96", --kv-disk-size, "400"]
          env:
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: hugging-face, key: token, optional: true}
            - {name: VLLM_CACHE_ROOT, value: /models/vllm}  # compiled code is each replica's own
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "4", memory: 128Gi}  # /dev/shm counts, and with it the RAM tier
            limits: {nvidia.com/gpu: "1", memory: 128Gi}
          # The port opens after the download, the compilation and the self-test.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            failureThreshold: 180
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          volumeMounts:
            - {name: config, mountPath: /config, readOnly: true}
            - {name: keys, mountPath: /keys, readOnly: true}  # with a subPath it would never be updated
            - {name: data, mountPath: /data}
            - {name: models, mountPath: /models}
            - {name: cache, mountPath: /cache}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: config, configMap: {name: warmline}}
        - {name: keys, secret: {secretName: warmline-keys}}
        - {name: data, persistentVolumeClaim: {claimName: warmline-data}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 104Gi}}
  volumeClaimTemplates:
    - metadata:
        name: models
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 100Gi}
    - metadata:
        name: cache  # the disk tier, best on a local SSD
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 420Gi}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: warmline-data
spec:
  accessModes: [ReadWriteMany]  # of a storage class with working file locks
  resources:
    requests: {storage: 20Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: replicas
spec:
  clusterIP: None
  publishNotReadyAddresses: true  # the router makes its own checks
  selector: {app: warmline}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: warmline
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: warmline}
