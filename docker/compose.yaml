# Two nodes on one machine, one GPU each. From the folder that holds corpus.jsonl:
#   DATA_DIR=$PWD USER_ID=$(id -u):$(id -g) docker compose -f path/to/docker/compose.yaml up --build
x-node: &node
  image: minimind-ds
  user: ${USER_ID:-1000:1000}
  shm_size: 2gb
  stop_grace_period: 60s
  restart: on-failure:10 # the same command resumes
  volumes:
    - ${DATA_DIR:?set DATA_DIR to the folder that holds corpus.jsonl}:/work
  command: --deepspeed_config zero2_multinode.json --data corpus.jsonl --out runs/two-nodes

x-cluster: &cluster
  NNODES: 2
  MASTER_ADDR: node0

services:
  node0:
    <<: *node
    build: { context: .., dockerfile: docker/Dockerfile }
    environment: { <<: *cluster, NODE_RANK: 0 }
    deploy:
      resources: { reservations: { devices: [{ driver: nvidia, device_ids: ["0"], capabilities: [gpu] }] } }
  node1:
    <<: *node
    pull_policy: never
    depends_on: [node0]
    environment: { <<: *cluster, NODE_RANK: 1 }
    deploy:
      resources: { reservations: { devices: [{ driver: nvidia, device_ids: ["1"], capabilities: [gpu] }] } }
