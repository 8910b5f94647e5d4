apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [replicas.yaml, router.yaml]
images:
  - {name: warmline, newName: registry.example.com/warmline, newTag: 0.1.0}  # built from Dockerfile.cuda
configMapGenerator:
  - {name: warmline, files: [warmline.toml]}
  - {name: router, files: [haproxy.cfg]}
