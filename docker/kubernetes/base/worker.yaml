apiVersion: apps/v1
kind: Deployment
metadata:
  name: worker
spec:
  strategy:
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
  selector:
    matchLabels: { app: worker }
  template:
    metadata:
      labels: { app: worker }
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 140 # longer than STEADY_DRAIN_SECONDS
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: worker
          image: steadyserve-worker
          args: [worker]
          envFrom:
            - configMapRef: { name: steady }
          env:
            - name: STEADY_INNER_SECRET
              valueFrom:
                secretKeyRef: { name: steady, key: inner-secret }
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: { name: steady, key: hf-token, optional: true }
          startupProbe:
            grpc: { port: 8001, service: startup }
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 720 # an hour, to download and load
          livenessProbe:
            grpc: { port: 8001, service: liveness }
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            grpc: { port: 8001, service: readiness }
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            # The worker fits its threads and KV pool to the limits.
            requests: { cpu: "4", memory: 8Gi }
            limits: { cpu: "4", memory: 8Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: scratch, mountPath: /tmp, subPath: tmp }
            - { name: scratch, mountPath: /cache, subPath: cache }
            - { name: models, mountPath: /models }
            - { name: shm, mountPath: /dev/shm }
      volumes:
        - { name: scratch, emptyDir: {} }
        - { name: models, emptyDir: {} }
        - { name: shm, emptyDir: { medium: Memory, sizeLimit: 1Gi } }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: worker
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: { app: worker }
