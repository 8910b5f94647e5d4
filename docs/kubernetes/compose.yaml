# One replica for each GPU of one machine, behind the same router. See ../fleet.md.
# Its .env has MODEL, GPUS (1, 2, 4 or 8), COMPOSE_PROFILES=${GPUS}, RAM_TIER_GIB for all replicas together,
# and VLLM_API_KEY.
name: warmline

x-replica: &replica
  build: {context: ../.., dockerfile: Dockerfile.cuda}
  image: warmline
  entrypoint: [sh, -c]
  command:
    - exec warmline serve "$$MODEL" --host 0.0.0.0 --data-dir /data --config /config/warmline.toml
      --shutdown-timeout 120 --kv-offloading-size "$$((RAM_TIER_GIB / GPUS))"
  environment:
    MODEL: ${MODEL:-Qwen/Qwen3-8B}
    GPUS: ${GPUS:?the number of GPUs}
    RAM_TIER_GIB: ${RAM_TIER_GIB:?the RAM for all tiers together, such as half of the machine's}
    VLLM_API_KEY: ${VLLM_API_KEY:?the key that agents will send}
    HF_TOKEN: ${HF_TOKEN:-}
    VLLM_CACHE_ROOT: /models/vllm
  shm_size: 4096gb  # only a limit: the tier takes its share and no more
  stop_grace_period: 150s
  restart: unless-stopped
  configs:
    - {source: warmline, target: /config/warmline.toml}
  volumes: [data:/data, models:/models]

services:
  router:
    image: haproxy:2.6
    environment: {REPLICAS: replicas}
    ports: ["127.0.0.1:8000:8000"]
    stop_grace_period: 150s
    restart: unless-stopped
    volumes: [./haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro]
  warmline-0:
    <<: *replica
    networks: {default: {aliases: [warmline-0.replicas]}}
    deploy: {resources: {reservations: {devices: [{driver: nvidia, device_ids: ["0"], capabilities: [gpu]}]}}}
  warmline-1:
    <<: *replica
    profiles: ["2", "4", "8"]
    networks: {default: {aliases: [warmline-1.replicas]}}
    deploy: {resources: {reservations: {devices: [{driver: nvidia, device_ids: ["1"], capabilities: [gpu]}]}}}
  warmline-2:
    <<: *replica
    profiles: ["4", "8"]
    networks: {default: {aliases: [warmline-2.replicas]}}
    deploy: {resources: {reservations: {devices: [{driver: nvidia, device_ids: ["2"], capabilities: [gpu]}]}}}
  warmline-3:
    <<: *replica
    profiles: ["4", "8"]
    networks: {default: {aliases: [warmline-3.replicas]}}
    deploy: {resources: {reservations: {devices: [{driver: nvidia, device_ids: ["3"], capabilities: [gpu]}]}}}
  warmline-4:
    <<: *replica
    profiles: ["8"]
    networks: {default: {aliases: [warmline-4.replicas]}}
    deploy: {resources: {reservations: {devices: [{driver: nvidia, device_ids: ["4"], capabilities: [gpu]}]}}}
  warmline-5:
    <<: *replica
    profiles: ["8"]
    networks: {default: {aliases: [warmline-5.replicas]}}
    deploy: {resources: {reservations: {devices: [{driver: nvidia, device_ids: ["5"], capabilities: [gpu]}]}}}
  warmline-6:
    <<: *replica
    profiles: ["8"]
    networks: {default: {aliases: [warmline-6.replicas]}}
    deploy: {resources: {reservations: {devices: [{driver: nvidia, device_ids: ["6"], capabilities: [gpu]}]}}}
  warmline-7:
    <<: *replica
    profiles: ["8"]
    networks: {default: {aliases: [warmline-7.replicas]}}
    deploy: {resources: {reservations: {devices: [{driver: nvidia, device_ids: ["7"], capabilities: [gpu]}]}}}

configs:
  warmline:
    content: |
      store.shared = true

volumes:
  data:
  models:
