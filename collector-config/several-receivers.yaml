# Shares the load between two `spanvet serve` that write to one store, at SPANVET_URL and SPANVET_URL_2.
# Any receiver can take any span, and sessions are joined in the store. So if you have a load balancer, give its address
# to durable.yaml instead. Here the trace id decides, and the half of a receiver that is down waits in its queue.
#
# For a third, add a filter, an exporter and two pipelines, and share the digits out again.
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

  # Each drops the other's half, by the last digit of the trace id. Log records with no trace go to the first.
  filter/first:
    trace_conditions: ['IsMatch(span.trace_id.string, "[89a-f]\\z")']
    log_conditions: ['IsMatch(log.trace_id.string, "[89a-f]\\z")']
  filter/second:
    trace_conditions: ['not IsMatch(span.trace_id.string, "[89a-f]\\z")']
    log_conditions: ['not IsMatch(log.trace_id.string, "[89a-f]\\z")']

exporters:
  otlp_http/first: &spanvet
    endpoint: ${env:SPANVET_URL:-http://127.0.0.1:14318}
    headers: {Authorization: "Bearer ${env:SPANVET_SEND_TOKEN:-}"}
    tls: {ca_file: "${env:SPANVET_CA_FILE:-}"}
    compression: zstd
    timeout: 30s
    retry_on_failure: {initial_interval: 1s, max_interval: 10s, max_elapsed_time: 0s}  # 0s: never give up
    sending_queue:
      storage: file_storage
      sizer: bytes
      queue_size: ${env:COLLECTOR_QUEUE_BYTES:-4294967296}
      batch: {sizer: bytes, min_size: 1048576, max_size: 33554432, flush_timeout: 200ms}
  otlp_http/second:
    <<: *spanvet
    endpoint: ${env:SPANVET_URL_2:-http://127.0.0.1:24318}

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
    traces/first:
      receivers: [otlp]
      processors: [memory_limiter, filter/first]
      exporters: [otlp_http/first]
    logs/first:
      receivers: [otlp]
      processors: [memory_limiter, filter/first]
      exporters: [otlp_http/first]
    traces/second:
      receivers: [otlp]
      processors: [memory_limiter, filter/second]
      exporters: [otlp_http/second]
    logs/second:
      receivers: [otlp]
      processors: [memory_limiter, filter/second]
      exporters: [otlp_http/second]
  telemetry:
    metrics:
      readers:
        - pull: {exporter: {prometheus: {host: 127.0.0.1, port: "${env:COLLECTOR_METRICS_PORT:-8888}"}}}
