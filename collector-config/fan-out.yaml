# Sends everything to the backend that you have, at BACKEND_URL, and traces and logs to spanvet as well.
# Each has its own queue on disk, as in durable.yaml, so one that is down catches up later and never holds up the other.
# docs/collector.md lists the environment variables.

receivers:
  otlp:
    protocols:
      grpc:
        endpoint: ${env:COLLECTOR_HOST:-127.0.0.1}:${env:COLLECTOR_GRPC_PORT:-4317}
        max_recv_msg_size_mib: 32  # spans that hold whole prompts outgrow the default
      http:
        endpoint: ${env:COLLECTOR_HOST:-127.0.0.1}:${env:COLLECTOR_HTTP_PORT:-4318}
        max_request_body_size: 33554432

processors:
  memory_limiter:  # past the limit, senders are told to try again
    check_interval: 1s
    limit_mib: ${env:COLLECTOR_MEMORY_MIB:-2048}

  # Batches nothing. It answers the sender at once, so that a full queue loses only its own side's data. Without it,
  # senders would stall and resend, and the healthy side would get copies and then gaps.
  batch/detach: {timeout: 0s}

exporters:
  otlp_http/spanvet:
    endpoint: ${env:SPANVET_URL:-http://127.0.0.1:14318}
    headers: {Authorization: "Bearer ${env:SPANVET_SEND_TOKEN:-}"}
    tls: {ca_file: "${env:SPANVET_CA_FILE:-}"}
    compression: zstd
    timeout: 30s
    retry_on_failure: &retry {initial_interval: 1s, max_interval: 10s, max_elapsed_time: 0s}
    sending_queue: &queued
      storage: file_storage
      sizer: bytes
      queue_size: ${env:COLLECTOR_QUEUE_BYTES:-4294967296}
  otlp_http/backend:
    endpoint: ${env:BACKEND_URL}
    headers: {Authorization: "${env:BACKEND_AUTHORIZATION:-}"}
    timeout: 30s
    retry_on_failure: *retry
    sending_queue: *queued

extensions:
  file_storage:
    directory: &queue ${env:COLLECTOR_QUEUE_DIR:-collector-queue}
    create_directory: true
    directory_permissions: "0700"
    fsync: true
    compaction: {directory: *queue, on_rebound: true, cleanup_on_start: true}

service:
  extensions: [file_storage]
  pipelines:
    traces/spanvet:
      receivers: [otlp]
      processors: [memory_limiter, batch/detach]
      exporters: [otlp_http/spanvet]
    logs/spanvet:
      receivers: [otlp]
      processors: [memory_limiter, batch/detach]
      exporters: [otlp_http/spanvet]
    traces/backend:
      receivers: [otlp]
      processors: [memory_limiter, batch/detach]
      exporters: [otlp_http/backend]
    logs/backend:
      receivers: [otlp]
      processors: [memory_limiter, batch/detach]
      exporters: [otlp_http/backend]
    metrics/backend:
      receivers: [otlp]
      processors: [memory_limiter, batch/detach]
      exporters: [otlp_http/backend]
  telemetry:
    metrics:
      readers:
        - pull: {exporter: {prometheus: {host: 127.0.0.1, port: "${env:COLLECTOR_METRICS_PORT:-8888}"}}}
