# The base install, with no torch. Build from the repository's root:
#   docker build -f docker/Dockerfile -t rollout-worker .
ARG BASE=python:3.11-slim

FROM ${BASE} AS build
RUN python3 -m venv /opt/venv
COPY pyproject.toml README.md /src/
COPY schemas /src/schemas
COPY metrics /src/metrics
COPY worker /src/worker
RUN /opt/venv/bin/pip install --no-cache-dir /src

FROM ${BASE}
RUN useradd --uid 10001 --create-home worker && install -d -o worker /data
COPY --from=build /opt/venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH \
    HF_HOME=/data/huggingface \
    ROLLOUT_SERVER__HOST=0.0.0.0 \
    ROLLOUT_SERVER__DATA_DIR=/data/store
USER 10001
VOLUME /data
EXPOSE 8100
ENTRYPOINT ["rollout-worker"]
CMD ["serve", "--config", "/config/worker.toml"]
