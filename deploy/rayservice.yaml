# For KubeRay 1.6 or newer. Fill in IMAGE, built from deploy/Dockerfile, and make the secret:
#     kubectl create secret generic tandem --from-env-file ~/.config/tandem/secrets.env
# This file has never been launched.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: tandem
spec:
  # After an upgrade has moved the traffic to a new cluster, the old one's streams get this long.
  rayClusterDeletionDelaySeconds: 600
  serveConfigV2: |
    proxy_location: HeadOnly
    http_options:
      host: 0.0.0.0
      port: 8000
    applications:
      - name: tandem
        route_prefix: /
        import_path: tandem.cluster.application:build
        args:
          model: HuggingFaceTB/SmolLM2-135M-Instruct
          device: cuda
          prefill: 1
          decode: 1
          # min-prefill: 0  # lets prompts run on either role, and the prefill role come and go
          actors-per-device: 1
          shutdown-timeout: 30  # if you raise it, raise the pods' times below as much
  rayClusterConfig:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams:
        # No actor runs here. Ray would count any of the host's GPUs that the container can see.
        num-cpus: "0"
        num-gpus: "0"
      template:
        spec:
          terminationGracePeriodSeconds: 75
          containers:
            - name: ray-head
              image: IMAGE
              lifecycle:
                preStop: {exec: {command: [tandem, stop]}}
              env:
                - name: RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH  # OpenAI's errors, and deadlines
                  value: tandem.cluster.ray_settings.proxy_middlewares
                - name: RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS  # a frozen ingress gets no grace
                  value: "1"
              envFrom:
                - secretRef: {name: tandem}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
              resources:
                limits: {cpu: "4", memory: 16Gi}
    workerGroupSpecs:
      # These pods never show as ready, having no Serve proxy. That keeps HTTP traffic off them.
      - groupName: gpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            terminationGracePeriodSeconds: 75
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray-worker
                image: IMAGE
                lifecycle:  # the actors go on while the head's requests finish
                  preStop: {exec: {command: [sleep, "45"]}}
                envFrom:
                  - secretRef: {name: tandem}
                resources:
                  limits: {cpu: "6", memory: 48Gi, nvidia.com/gpu: 1}
