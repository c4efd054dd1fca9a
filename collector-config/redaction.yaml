# Masks e-mail addresses, card numbers and secrets before they reach the queue's disk or leave this machine.
# Prompts and tool arguments are JSON inside an attribute, so each pattern and mask here leaves JSON valid.
# The queue is that of durable.yaml. docs/collector.md lists the environment variables.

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

  redaction/text:
    allow_all_keys: true
    redact_all_types: true  # lists and maps too; one with a match becomes JSON text
    summary: silent
    masking_string: "[redacted]"
    # Masked ids would join different sessions into one.
    ignored_key_patterns: &ids ['(?i)(session|conversation|thread|chat|call|response)[._]?id$']
    # Not every key with "token" in it: most of those are counts.
    blocked_key_patterns:
      - '(?i)(authorization|cookie|password|secret|api[._-]?key|(access|refresh|auth|bearer)[._-]?token)$'
    # A match takes an escape before it along, as in `\njo@example.com`. Half of one would break the JSON.
    blocked_values:
      - '\\*(?:\\+u[0-9a-fA-F]{4}|[\pL\w.%+-])+@[\pL\w-]+(?:\.[\pL\w-]+)*\.\pL{2,}'
      - '(?:\\+[nrt]|\b)(?:sk-[\w-]{20,}|gh[pousr]_\w{30,}|xox[abprs]-[\w-]{10,}|AKIA[0-9A-Z]{16})'
      - '(?:\\+[nrt]|\b)(?:Bearer [\w.~+/=-]{15,}[\w=-]|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]+)'

  redaction/cards:
    allow_all_keys: true
    redact_all_types: true
    summary: silent
    masking_string: "9999999999999999"  # valid where JSON has the card as a number
    ignored_key_patterns: *ids
    allowed_values: ['^-?\d+\.\d+$']  # a cost or a score, whose decimals may look like a card
    blocked_values:
      - '(?:\\+[nrt]|\b)(?:4\d{3}|5[1-5]\d\d|6011)(?:\d{12}|(?:[ -]\d{4}){3})\b'
      - '(?:\\+[nrt]|\b)3[47]\d\d(?:\d{11}|[ -]\d{6}[ -]\d{5})\b'

  # In a span, redaction sees only attributes. So the name and the error message pass through it as two of them.
  transform/expose:
    trace_statements:
      - set(span.attributes["spanvet.name"], span.name)
      - set(span.attributes["spanvet.message"], span.status.message)
  transform/restore:
    trace_statements:
      - set(span.name, span.attributes["spanvet.name"])
      - set(span.status.message, span.attributes["spanvet.message"])
      - delete_matching_keys(span.attributes, "^spanvet\\.(name|message)\\z")

exporters:
  otlp_http/spanvet:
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
    traces:
      receivers: [otlp]
      processors: [memory_limiter, transform/expose, redaction/text, redaction/cards, transform/restore]
      exporters: [otlp_http/spanvet]
    logs:
      receivers: [otlp]
      processors: [memory_limiter, redaction/text, redaction/cards]
      exporters: [otlp_http/spanvet]
  telemetry:
    metrics:
      readers:
        - pull: {exporter: {prometheus: {host: 127.0.0.1, port: "${env:COLLECTOR_METRICS_PORT:-8888}"}}}
