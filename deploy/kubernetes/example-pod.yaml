# An unchanged PyTorch image with 8 GiB of one GPU. It prints the size that it sees.
apiVersion: v1
kind: Pod
metadata:
  name: membroker-example
spec:
  runtimeClassName: nvidia
  restartPolicy: Never
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  containers:
    - name: torch
      image: pytorch/pytorch:2.5.1-cuda12.4-cudnn9-runtime
      command: [python, -c, "import torch; print(torch.cuda.mem_get_info()[1] >> 20, 'MiB')"]
      resources:
        limits:
          membroker.io/gpu-memory: 8
