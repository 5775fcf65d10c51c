# Trains on 2 nodes with 8 GPUs each: kubectl apply -f recipes/kubernetes.yaml
# IMAGE must have gshard-moe with its `cuda` extra, or with `cuda12` if the driver is before 580.
# The pods' account needs access to BUCKET.
# Try it first with `doctor` in place of `train`, and a backoffLimit of 0.
apiVersion: v1
kind: Service
metadata:
  name: moe
spec:
  clusterIP: None  # gives each pod a name in DNS
  publishNotReadyAddresses: true
  selector:
    job-name: moe
---
apiVersion: batch/v1
kind: Job
metadata:
  name: moe
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 20  # a crash fails every pod once, so keep this at 10 times `completions`
  podFailurePolicy:
    rules:
      - action: Ignore  # a preemption
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
      - action: Ignore  # the other pods, which save and stop together with a preempted one
        onExitCodes: {operator: In, values: [143]}
      - action: FailJob  # a mistake in the flags or the config
        onExitCodes: {operator: In, values: [2]}
  template:
    spec:
      subdomain: moe
      restartPolicy: Never
      terminationGracePeriodSeconds: 300  # to save in, after SIGTERM
      containers:
        - name: moe
          image: IMAGE
          command: [gshard-moe, train]
          args:
            - --config=gs://BUCKET/my.yaml
            - --workdir=gs://BUCKET/run
            - --num_processes=2  # as many as `completions`
          env:
            - {name: JAX_COMPILATION_CACHE_DIR, value: "gs://BUCKET/compiled"}
            - {name: XLA_CLIENT_MEM_FRACTION, value: "0.9"}
          resources:
            limits: {nvidia.com/gpu: 8}
          volumeMounts:
            - {name: shared-memory, mountPath: /dev/shm}  # NCCL needs more than the default
      volumes:
        - name: shared-memory
          emptyDir: {medium: Memory}
