# One run on four nodes, which meet through the shared volume.
# It needs token.yaml; see docs/deploy.md.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: traind-nodes
spec:
  accessModes: [ReadWriteMany]  # needs a storage class that nodes can share
  resources:
    requests: {storage: 20Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: traind-nodes
spec:
  # Headless: pod N is traind-nodes-N.traind-nodes.
  clusterIP: None
  selector: {app.kubernetes.io/name: traind, app.kubernetes.io/instance: traind-nodes}
  # The API answers all through a drain, though /readyz does not.
  publishNotReadyAddresses: true
  ports:
    - {name: api, port: 8470, targetPort: api}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: traind-nodes
spec:
  # The index orders the nodes. Keep these two counts and PET_NNODES equal.
  completionMode: Indexed
  completions: 4
  parallelism: 4
  # For failed runs (exit 1) and killed daemons, over all pods. Preemptions do not count.
  backoffLimit: 12
  # A new pod starts only once the old one has written its checkpoint.
  podReplacementPolicy: Failed
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions:
          - {type: DisruptionTarget, status: "True"}
      - action: Ignore  # preempted
        onExitCodes: {containerName: traind, operator: In, values: [75]}
      - action: FailJob  # a mistake in the config
        onExitCodes: {containerName: traind, operator: In, values: [2]}
  template:
    metadata:
      labels: {app.kubernetes.io/name: traind, app.kubernetes.io/instance: traind-nodes}
    spec:
      restartPolicy: Never
      subdomain: traind-nodes
      # Keep recovery.grace_seconds, below, a little under this.
      terminationGracePeriodSeconds: 120
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: traind
          image: registry.example.com/my-job:1
          args:
            - run
            - /job/run.yaml
            - run_dir=/data/run
            - api.host=0.0.0.0
            - api.port=8470
            - recovery.grace_seconds=110
          env:
            - name: TRAIND_TOKEN
              valueFrom:
                secretKeyRef: {name: traind-token, key: token}
            # The defaults of cluster.nodes and cluster.address.
            - name: PET_NNODES
              value: "4"
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            # Otherwise the thread count, and with it the rounding, follows the node's size.
            - name: OMP_NUM_THREADS
              value: "2"
          ports:
            - {name: api, containerPort: 8470}
          startupProbe:
            httpGet: {path: /healthz, port: api}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 120
          # The daemon restarts hung ranks itself. This is for a hung daemon.
          livenessProbe:
            httpGet: {path: /healthz, port: api}
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: api}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests: {cpu: "2", memory: 8Gi}
            limits: {memory: 8Gi}  # and nvidia.com/gpu, one for each rank
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: traind-nodes}
        # Loader workers pass batches through /dev/shm, which is otherwise 64 MB.
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
