# From the repository's root: docker build -f docker/Dockerfile -t minimind-ds .
# Any Debian or Ubuntu base with Python 3.10 or later works: torch's wheel brings its own CUDA libraries.
ARG BASE=nvidia/cuda:13.0.1-base-ubuntu24.04
# hadolint ignore=DL3006
FROM ${BASE}

# Mirrors: APT_MIRROR replaces the scheme and host of the base's package sources.
ARG APT_MIRROR=""
ARG PIP_INDEX_URL
# Another build of torch, for an older driver.
ARG TORCH_INDEX_URL=""

# g++ and Python's headers are for torch.compile. Versions follow the base's release.
# hadolint ignore=DL3008
RUN if [ -n "$APT_MIRROR" ]; then \
      find /etc/apt \( -name '*.list' -o -name '*.sources' \) \
        -exec sed -i -E "/nvidia/! s#https?://[^/ ]+#${APT_MIRROR}#" {} +; \
    fi \
 && apt-get update \
 && apt-get install -y --no-install-recommends \
      ca-certificates g++ ibverbs-providers python3 python3-dev python3-venv procps tini \
 && rm -rf /var/lib/apt/lists/* \
 && python3 -m venv /opt/venv \
 && useradd --create-home --non-unique --uid 1000 trainer \
 && install -d -o trainer -g trainer /work

ENV PATH=/opt/venv/bin:$PATH PYTHONUNBUFFERED=1 PIP_NO_CACHE_DIR=1 LANG=C.UTF-8

# The dependencies have a layer of their own, which a change to the code does not rebuild.
WORKDIR /opt/minimind-ds
COPY constraints.txt requirements.txt ./
# With no GPU at build time, DeepSpeed's installer cannot ask one for its architecture.
# hadolint ignore=DL3013
RUN pip install -c constraints.txt ${TORCH_INDEX_URL:+--index-url "$TORCH_INDEX_URL"} torch \
 && TORCH_CUDA_ARCH_LIST=8.6 pip install -c constraints.txt -r requirements.txt gcsfs gguf openai pyarrow s3fs

COPY setup.py pyproject.toml README.md LICENSE ./
COPY ds_configs ds_configs
COPY minimind_ds minimind_ds
COPY launch launch
COPY docker/entrypoint.sh /usr/local/bin/entrypoint
RUN pip install --no-deps . && rm -rf build ./*.egg-info minimind_ds

USER 1000
WORKDIR /work
ENTRYPOINT ["tini", "--", "entrypoint"]
