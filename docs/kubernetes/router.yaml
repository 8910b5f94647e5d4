apiVersion: apps/v1
kind: Deployment
metadata:
  name: router
spec:
  replicas: 2
  selector:
    matchLabels: {app: warmline-router}
  template:
    metadata:
      labels: {app: warmline-router}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 150  # the image's stop signal lets open requests finish
      containers:
        - name: haproxy
          image: haproxy:2.6
          env:
            - name: NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
            - {name: REPLICAS, value: replicas.$(NAMESPACE).svc.cluster.local}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: 500m, memory: 1Gi}
          readinessProbe:
            httpGet: {path: /router-health, port: http}
            periodSeconds: 5
          livenessProbe:
            httpGet: {path: /router-health, port: http}
          lifecycle:
            preStop:
              exec: {command: [sleep, "10"]}  # until the Service sends it nothing new
          volumeMounts:
            - {name: config, mountPath: /usr/local/etc/haproxy, readOnly: true}
      volumes:
        - {name: config, configMap: {name: router}}
---
apiVersion: v1
kind: Service
metadata:
  name: warmline
spec:
  selector: {app: warmline-router}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: router
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: warmline-router}
