apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: router
spec:
  serviceName: warmline
  replicas: 2  # each is the other's peer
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
          command: [sh, -c]
          args:
            - export PEER="router-$((1 - ${HOSTNAME##*-}))";
              PEER_ADDRESS="$PEER:1024" exec haproxy -W -db -f /usr/local/etc/haproxy/haproxy.cfg
          env:
            - name: NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
            - {name: REPLICAS, value: replicas.$(NAMESPACE).svc.cluster.local}
          ports:
            - {name: http, containerPort: 8000}
            - {name: peer, containerPort: 1024}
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
# HAProxy looks up a peer once, so each has an address that outlasts its pod.
apiVersion: v1
kind: Service
metadata:
  name: router-0
spec:
  publishNotReadyAddresses: true
  selector: {statefulset.kubernetes.io/pod-name: router-0}
  ports:
    - {name: peer, port: 1024, targetPort: peer}
---
apiVersion: v1
kind: Service
metadata:
  name: router-1
spec:
  publishNotReadyAddresses: true
  selector: {statefulset.kubernetes.io/pod-name: router-1}
  ports:
    - {name: peer, port: 1024, targetPort: peer}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: router
spec:
  podSelector:
    matchLabels: {app: warmline-router}
  ingress:
    - ports: [{port: http}]
    - ports: [{port: peer}]  # it takes no key
      from: [{podSelector: {matchLabels: {app: warmline-router}}}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: router
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: warmline-router}
