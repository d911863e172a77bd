# A run on Kubernetes that outlives its pods and their nodes. docs/rented-machines.md explains it.
#
#   kubectl create secret generic bucket --from-env-file bucket.env
#   kubectl apply -f launch/kubernetes.yaml
#
# Set the image, --data and --out below. For another number of nodes, change completions, parallelism and NNODES alike.
apiVersion: v1
kind: Service # it gives the pods names, by which they find the first one
metadata:
  name: minimind-ds
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: minimind-ds
---
apiVersion: batch/v1
kind: Job
metadata:
  name: minimind-ds
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 30 # when one pod is lost, each of the others fails once
  podFailurePolicy:
    rules:
      - action: Ignore # the pod was evicted, or its node is gone
        onPodConditions: [{ type: DisruptionTarget }]
      - action: Ignore # the run has saved and paused
        onExitCodes: { operator: In, values: [75] }
  template:
    spec:
      subdomain: minimind-ds
      restartPolicy: Never
      terminationGracePeriodSeconds: 120 # time to save and to upload
      containers:
        - name: train
          image: minimind-ds # built from docker/Dockerfile, and pushed to your registry
          args: [--data, "s3://BUCKET/store", --out, "s3://BUCKET/run", --save-every, 2m]
          env:
            - { name: NNODES, value: "2" }
            - { name: MASTER_ADDR, value: minimind-ds-0.minimind-ds }
            - name: NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
          envFrom:
            - secretRef: { name: bucket }
          resources:
            limits: { nvidia.com/gpu: 1 }
          volumeMounts:
            - { name: shared-memory, mountPath: /dev/shm }
      volumes:
        - name: shared-memory # for NCCL
          emptyDir: { medium: Memory, sizeLimit: 2Gi }
