# docker build -t spanvet .
# docs/collector.md says how to run it.
FROM python:3.11-slim AS build
ARG EXTRAS=s3
WORKDIR /source
COPY . .
RUN python -m venv /opt/spanvet && /opt/spanvet/bin/pip install --no-cache-dir ".[${EXTRAS}]"

FROM python:3.11-slim
COPY --from=build /opt/spanvet /opt/spanvet
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /data spanvet \
    && install --directory --owner spanvet --group spanvet --mode 700 /data
USER 10001:10001
# The store, and beside it spanvet.yaml if there is one.
VOLUME /data
WORKDIR /data
ENV PATH=/opt/spanvet/bin:$PATH SPANVET_STORE=/data/store
EXPOSE 4317 4318
HEALTHCHECK --interval=15s --timeout=5s --start-period=30s \
    CMD ["python", "-c", "from http.client import HTTPConnection as C; c = C('127.0.0.1', 4318); c.request('GET', '/healthz'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["spanvet"]
CMD ["serve", "--host", "0.0.0.0"]
