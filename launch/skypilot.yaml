# A run on the cheapest interruptible machines that SkyPilot finds. docs/rented-machines.md explains it.
# From the repository's root, with the bucket's keys in the environment:
#
#   sky jobs launch launch/skypilot.yaml --env DATA=s3://BUCKET/store --env OUT=s3://BUCKET/run \
#       --secret AWS_ACCESS_KEY_ID --secret AWS_SECRET_ACCESS_KEY
name: minimind-ds
num_nodes: 1
workdir: .

resources:
  accelerators: [RTX3090:1, RTX4090:1, L4:1]
  use_spot: true
  job_recovery:
    max_restarts_on_errors: 3 # a machine that is taken away does not count

envs:
  DATA: null
  OUT: null
  FLAGS: --save-every 2m

secrets:
  AWS_ACCESS_KEY_ID: null
  AWS_SECRET_ACCESS_KEY: null

setup: make setup

run: |
  .venv/bin/torchrun --nnodes "$SKYPILOT_NUM_NODES" --node-rank "$SKYPILOT_NODE_RANK" \
    --nproc-per-node "$SKYPILOT_NUM_GPUS_PER_NODE" --master-addr "$(echo "$SKYPILOT_NODE_IPS" | head -n 1)" \
    launch/train.py --data "$DATA" --out "$OUT" $FLAGS
