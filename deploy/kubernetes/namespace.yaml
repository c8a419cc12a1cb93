apiVersion: v1
kind: Namespace
metadata:
  name: membroker
  labels:
    # The other levels forbid the node's PID namespace and folders.
    pod-security.kubernetes.io/enforce: privileged
