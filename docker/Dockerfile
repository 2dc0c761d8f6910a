# From the root of the repository:
#   docker build --file docker/Dockerfile --target cpu --tag baton:0.1.0-cpu .
#   docker build --file docker/Dockerfile --target cuda --tag baton:0.1.0-cuda .

FROM python:3.11.14-slim-bookworm AS python

FROM nvidia/cuda:13.0.2-devel-ubuntu22.04 AS toolkit

FROM python AS tools
ENV UV_COMPILE_BYTECODE=1 UV_NO_CACHE=1 VIRTUAL_ENV=/opt/baton BATON_LAYER=/layer
WORKDIR /source
RUN python -m venv "$VIRTUAL_ENV" && "$VIRTUAL_ENV/bin/pip" install --no-cache-dir uv==0.13.15

# A stage of its own, so that a change to pyproject.toml which leaves this list as it is installs nothing anew.
FROM tools AS list
# piper-tts, which the default voice needs, is under the GPL. --build-arg EXTRA= leaves it out.
ARG EXTRA=piper
COPY pyproject.toml constraints.txt ./
RUN "$VIRTUAL_ENV/bin/uv" pip compile pyproject.toml --constraints constraints.txt ${EXTRA:+--extra="$EXTRA"} --quiet --no-header --no-annotate --output-file packages.txt

FROM tools AS packages
COPY --from=list /source/packages.txt ./
RUN "$VIRTUAL_ENV/bin/uv" pip install --no-deps --requirements packages.txt

# Baton alone, which is the last layer of both images.
FROM tools AS own
COPY pyproject.toml README.md LICENSE ./
COPY baton baton
RUN "$VIRTUAL_ENV/bin/uv" pip install --no-deps --python "$VIRTUAL_ENV/bin/python" --prefix "$BATON_LAYER" .

FROM python AS runtime
# Triton and torch.compile build code as they run. Debian keeps only the newest version of each package.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install --yes --no-install-recommends g++ libnuma1 && rm -rf /var/lib/apt/lists/*
# The file in the home keeps Ray's head from calling the cloud metadata addresses, however Ray is started.
# KubeRay calls `ray` and `python` from a login shell, which resets PATH.
RUN useradd --create-home --uid 1000 baton \
    && echo '{}' > /home/baton/ray_bootstrap_config.yaml \
    && install --directory --owner baton --group baton /cache \
    && echo 'PATH=/opt/baton/bin:$PATH' > /etc/profile.d/baton.sh
COPY --from=packages /opt/baton /opt/baton
ENV PATH=/opt/baton/bin:$PATH \
    HOME=/home/baton \
    BATON_HOST=0.0.0.0 \
    HF_HOME=/cache/huggingface \
    VLLM_CACHE_ROOT=/cache/vllm \
    TRITON_CACHE_DIR=/cache/triton \
    TORCHINDUCTOR_CACHE_DIR=/cache/inductor \
    FLASHINFER_WORKSPACE_BASE=/cache \
    RAY_USAGE_STATS_ENABLED=0
WORKDIR /home/baton
VOLUME /cache
EXPOSE 8000
HEALTHCHECK --interval=15s --timeout=10s --start-period=30m \
    CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/health'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["baton"]
CMD ["serve"]

FROM runtime AS cuda
# UCX opens these for RDMA. CUDA's libraries come with torch, but vLLM's kernels need its compiler too.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install --yes --no-install-recommends ibverbs-providers libibverbs1 librdmacm1 \
    && rm -rf /var/lib/apt/lists/*
COPY --from=toolkit /usr/local/cuda-13.0 /usr/local/cuda
ENV CUDA_HOME=/usr/local/cuda PATH=$PATH:/usr/local/cuda/bin NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64
COPY --from=own /layer /opt/baton
USER 1000

FROM runtime AS cpu
COPY --from=own /layer /opt/baton
USER 1000
