# Passes traces and logs on to spanvet through a queue on disk. What the Collector has acknowledged outlasts a crash of
# either program. After one, some requests are sent twice, and spanvet stores their spans once.
#
# Add no `batch` processor: it acknowledges data that is only in memory.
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

exporters:
  otlp_http/spanvet:
    endpoint: ${env:SPANVET_URL:-http://127.0.0.1:14318}
    headers: {Authorization: "Bearer ${env:SPANVET_SEND_TOKEN:-}"}
    tls: {ca_file: "${env:SPANVET_CA_FILE:-}"}
    compression: zstd
    timeout: 30s  # under spanvet's 60 s for an upload, whose 408 the Collector would not retry
    retry_on_failure: {initial_interval: 1s, max_interval: 10s, max_elapsed_time: 0s}  # 0s: never give up
    sending_queue:
      storage: file_storage
      sizer: bytes
      # For traces, and as much again for logs. When it is full, senders are told to try again.
      queue_size: ${env:COLLECTOR_QUEUE_BYTES:-4294967296}
      # Half of spanvet's 64 MiB, and no less than a request above: a span larger than `max_size` would be dropped.
      batch: {sizer: bytes, min_size: 1048576, max_size: 33554432, flush_timeout: 200ms}

extensions:
  file_storage:
    directory: &queue ${env:COLLECTOR_QUEUE_DIR:-collector-queue}
    create_directory: true
    directory_permissions: "0700"
    fsync: true  # before each acknowledgement, so that a power cut loses nothing either
    # Gives the disk space back once a backlog is gone.
    compaction: {directory: *queue, on_rebound: true, cleanup_on_start: true}

service:
  extensions: [file_storage]
  pipelines:
    traces:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [otlp_http/spanvet]
    logs:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [otlp_http/spanvet]
  telemetry:
    metrics:
      readers:
        - pull: {exporter: {prometheus: {host: 127.0.0.1, port: "${env:COLLECTOR_METRICS_PORT:-8888}"}}}
