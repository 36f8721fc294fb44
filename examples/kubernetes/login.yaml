# A pod to submit from, for those whose own machine lacks the volume. Set the image and the claim.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: keepstep-login
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: keepstep-login
rules:
  - {apiGroups: [batch], resources: [jobs], verbs: [create, get, delete]}
  - {apiGroups: [""], resources: [serviceaccounts], resourceNames: [keepstep], verbs: [get]}
  - {apiGroups: [""], resources: [pods, events], verbs: [list]} # for `keepstep status` to say why a Job waits
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: keepstep-login
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: keepstep-login}
subjects:
  - {kind: ServiceAccount, name: keepstep-login}
---
apiVersion: v1
kind: Pod
metadata:
  name: keepstep-login
spec:
  serviceAccountName: keepstep-login
  volumes:
    - {name: shared, persistentVolumeClaim: {claimName: shared}}
  containers:
    - name: login
      image: registry.example.com/keepstep:latest
      command: [sleep, infinity]
      workingDir: /shared
      env:
        - {name: HOME, value: /shared/home} # so that the caches and the list of exclusions are on the volume
      envFrom:
        - secretRef: {name: bucket-credentials, optional: true} # a launch tests the bucket
      volumeMounts:
        - {name: shared, mountPath: /shared}
