# Passes traces and logs on to spanvet. Some stacks put a model's messages in log records, so both are needed.
#
#   spanvet serve --http-port 14318 --grpc-port 14317
#   otelcol-contrib --config forward.yaml
#
# The queue is in memory: it outlasts a restart of spanvet, but not of the Collector. For that, take durable.yaml.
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
    timeout: 30s
    retry_on_failure: {initial_interval: 1s, max_interval: 10s, max_elapsed_time: 0s}  # 0s: never give up
    sending_queue:
      sizer: bytes
      queue_size: ${env:COLLECTOR_QUEUE_BYTES:-268435456}
      batch: {sizer: bytes, min_size: 1048576, max_size: 33554432, flush_timeout: 200ms}

service:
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
