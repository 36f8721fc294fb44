# A made-up cluster. Each key is explained in keepstep's conf/config.yaml.
kind: kubernetes
image: registry.example.com/keepstep:latest
gpus_per_node: 8
cpus_per_node: 90
spares: 1
pod:
  spec:
    tolerations:
      - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
    volumes:
      - {name: shared, persistentVolumeClaim: {claimName: shared}}
    containers:
      - volumeMounts:
          - {name: shared, mountPath: /shared}
        envFrom:
          - secretRef: {name: bucket-credentials, optional: true}
