# Build from the repository's root:
#   docker build -f docker/Dockerfile -t rollout-worker .

# Any Debian or Ubuntu image with Python 3.11 or newer and its venv module.
ARG BASE=python:3.11-slim

FROM ${BASE} AS build
# With commas between them, such as "ray,parquet". Only "local" brings torch.
ARG EXTRAS=""
# Further arguments for installing torch, such as the index of its CPU build.
ARG TORCH_ARGS=""
ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
RUN python3 -m venv /opt/venv \
    && case ",${EXTRAS}," in *,local,*) pip install torch==2.13.0 ${TORCH_ARGS} ;; esac
COPY pyproject.toml README.md /src/
COPY schemas/rollout_schemas /src/schemas/rollout_schemas
COPY metrics/rollout_metrics /src/metrics/rollout_metrics
COPY worker/rollout_worker /src/worker/rollout_worker
RUN pip install "/src${EXTRAS:+[${EXTRAS}]}"

FROM ${BASE}
# KubeRay may start a node from a login shell, which resets PATH.
RUN apt-get update \
    && apt-get install -y --no-install-recommends tini \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt/* \
    && echo 'PATH=/opt/venv/bin:$PATH' > /etc/profile.d/venv.sh \
    && groupadd --gid 10001 worker \
    && useradd --uid 10001 --gid worker --home-dir /data --no-create-home --no-log-init worker \
    && install -d -o worker -g worker /data
COPY --from=build /opt/venv /opt/venv
# The port is set here, where it wins over the config file's, so that the health check knows it.
ENV PATH=/opt/venv/bin:$PATH \
    HOME=/data \
    HF_HOME=/data/huggingface \
    HF_HUB_DISABLE_TELEMETRY=1 \
    ROLLOUT_SERVER__HOST=0.0.0.0 \
    ROLLOUT_SERVER__PORT=8100 \
    ROLLOUT_SERVER__DATA_DIR=/data/store
WORKDIR /config
USER 10001:10001
VOLUME /data
EXPOSE 8100
# Not /readyz: restarting the worker would not bring a model server back.
HEALTHCHECK --interval=15s --timeout=10s --start-period=5m \
    CMD ["python", "-I", "-c", "import http.client, os, sys; c = http.client.HTTPConnection('127.0.0.1', int(os.environ['ROLLOUT_SERVER__PORT']), timeout=8); c.request('GET', '/healthz'); sys.exit(c.getresponse().status != 200)"]
# tini passes signals on, and reaps the programs that a tool leaves behind; with -s, also where it is not process 1.
ENTRYPOINT ["tini", "-s", "--", "rollout-worker"]
CMD ["serve"]
