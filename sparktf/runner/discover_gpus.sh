#!/bin/sh
# Tells Spark which GPUs this host has. Name it in spark.executor.resource.gpu.discoveryScript.
set -eu
listing=$(nvidia-smi --query-gpu=index --format=csv,noheader)
addresses=""
index=0
# With CUDA_VISIBLE_DEVICES set, an address is a position in that list.
for _ in $(echo "${CUDA_VISIBLE_DEVICES-$listing}" | tr ',' ' '); do
    addresses="$addresses${addresses:+, }\"$index\""
    index=$((index + 1))
done
echo "{\"name\": \"gpu\", \"addresses\": [$addresses]}"
