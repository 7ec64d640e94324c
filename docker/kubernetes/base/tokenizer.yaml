apiVersion: v1
kind: Service
metadata:
  name: steady
spec:
  selector: { app: tokenizer }
  ports:
    - { name: http, port: 8000 }
    - { name: grpc, port: 50051, appProtocol: kubernetes.io/h2c }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tokenizer
spec:
  replicas: 2
  strategy:
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
  selector:
    matchLabels: { app: tokenizer }
  template:
    metadata:
      labels: { app: tokenizer }
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 140 # longer than STEADY_DRAIN_SECONDS
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: tokenizer
          image: steadyserve
          args: [tokenizer]
          envFrom:
            - configMapRef: { name: steady }
          env:
            - name: STEADY_INNER_SECRET
              valueFrom:
                secretKeyRef: { name: steady, key: inner-secret }
            - name: STEADY_API_KEY
              valueFrom:
                secretKeyRef: { name: steady, key: api-key }
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: { name: steady, key: hf-token, optional: true }
            - { name: STEADY_REDIS_URL, value: "redis://redis:6379" }
          ports:
            - { name: http, containerPort: 8000 }
            - { name: grpc, containerPort: 50051 }
          startupProbe:
            grpc: { port: 8001, service: startup }
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 60
          livenessProbe:
            grpc: { port: 8001, service: liveness }
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            grpc: { port: 8001, service: readiness }
            periodSeconds: 5
            timeoutSeconds: 5
          lifecycle:
            preStop:
              sleep: { seconds: 5 } # until the Service has stopped sending requests here
          resources:
            requests: { cpu: "1", memory: 1Gi }
            limits: { memory: 4Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: scratch, mountPath: /tmp, subPath: tmp }
            - { name: scratch, mountPath: /cache, subPath: cache }
            - { name: models, mountPath: /models }
      volumes:
        - { name: scratch, emptyDir: {} }
        - { name: models, emptyDir: {} }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: tokenizer
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: { app: tokenizer }
