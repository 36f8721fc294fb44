# What a run's pods may do. Apply it once in each namespace: kubectl apply -n NAMESPACE -f role.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: keepstep
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: keepstep
rules:
  # get tells a deleted Job from a suspended one. patch raises its backoff limit, and fails it after a bug.
  - {apiGroups: [batch], resources: [jobs], verbs: [get, patch]}
  # These take the pod of a lost or excluded node out of the Job, so that another starts at once.
  - {apiGroups: [""], resources: [pods], verbs: [list, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: keepstep
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: keepstep}
subjects:
  - {kind: ServiceAccount, name: keepstep}
