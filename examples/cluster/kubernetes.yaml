# Not run: this manifest has not been tried on a Kubernetes cluster.
#
#   kubectl apply -f examples/cluster/kubernetes.yaml
#
# It needs an image with Broadloom installed, and a ReadWriteMany claim named `training` that holds run.yaml and the
# data. A pod that is evicted saves on SIGTERM. Its replacement joins the others, and all go on from that checkpoint.
apiVersion: v1
kind: Service
metadata:
  name: broadloom
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: broadloom
---
apiVersion: batch/v1
kind: Job
metadata:
  name: broadloom
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 20
  template:
    spec:
      subdomain: broadloom
      restartPolicy: Never
      terminationGracePeriodSeconds: 300
      containers:
        - name: trainer
          image: your-registry/broadloom:latest
          workingDir: /training
          command:
            - torchrun
            - --nnodes=2
            - --nproc-per-node=gpu
            - --max-restarts=3
            - --rdzv-backend=c10d
            - --rdzv-endpoint=broadloom-0.broadloom:29400
            - --rdzv-id=broadloom
            - -m
            - broadloom
            - train
            - run.yaml
          env:
            - {name: BROADLOOM_CACHE, value: /training/cache}
            - {name: TORCH_ELASTIC_SHUTDOWN_TIMEOUT, value: "280"}
          resources:
            limits:
              nvidia.com/gpu: 8
          volumeMounts:
            - {name: training, mountPath: /training}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: training
          persistentVolumeClaim: {claimName: training}
        - name: shared-memory
          emptyDir: {medium: Memory}
