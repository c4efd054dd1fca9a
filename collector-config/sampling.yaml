# Keeps SPANVET_SAMPLE_PERCENT of the sessions, each with all its turns, and writes the chance into tracestate, from
# which spanvet weighs them. It draws as spanvet does, so a check's 10% of this 10% is the same sessions.
#
# Often only some spans of a trace name the session, so whole traces are gathered first, in memory. All spans of a trace
# must reach the same Collector. Log records all pass: a Collector cannot tell what became of their trace.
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

  # Drops nothing. It hands each trace on in one piece, shortly after its root span, which ends last.
  tail_sampling/gather:
    decision_wait_after_root_received: ${env:COLLECTOR_WAIT_AFTER_ROOT:-10s}
    decision_wait: ${env:COLLECTOR_WAIT_FOR_ROOT:-5m}
    num_traces: 100000
    block_on_overflow: true
    decision_cache: {sampled_cache_size: 1000000}
    policies: [{name: all, type: always_sample}]

  # Takes each batch for one trace, so put nothing that batches before it.
  transform/draw:
    error_mode: ignore  # logs the error; `propagate` would lose the trace
    trace_statements:
      # Finds the trace's session. Of several sessions, the root's counts, and then the earliest span's.
      - context: span
        shared_cache: true
        statements:
          # The attributes that spanvet reads, in its order. If your spanvet.yaml maps one of your own, put it first.
          - |-
            set(span.cache["names"], Concat([
            span.attributes["gcp.vertex.agent.session_id"],
            span.attributes["langsmith.metadata.thread_id"],
            span.attributes["langsmith.metadata.session_id"],
            span.attributes["langsmith.metadata.conversation_id"],
            span.attributes["gen_ai.conversation.id"],
            span.attributes["session.id"],
            span.attributes["traceloop.association.properties.session_id"],
            span.attributes["traceloop.association.properties.thread_id"],
            span.attributes["traceloop.association.properties.conversation_id"],
            span.attributes["ai.telemetry.metadata.sessionId"],
            span.attributes["ai.telemetry.metadata.session_id"],
            span.attributes["ai.telemetry.metadata.conversationId"],
            span.attributes["ai.telemetry.metadata.conversation_id"],
            span.attributes["ai.telemetry.metadata.threadId"],
            span.attributes["ai.telemetry.metadata.thread_id"],
            span.attributes["ai.telemetry.metadata.chatId"],
            span.attributes["ai.telemetry.metadata.chat_id"],
            span.attributes["ai.settings.context.sessionId"],
            span.attributes["ai.settings.context.session_id"],
            span.attributes["ai.settings.context.conversationId"],
            span.attributes["ai.settings.context.conversation_id"],
            span.attributes["ai.settings.context.threadId"],
            span.attributes["ai.settings.context.thread_id"],
            span.attributes["ai.settings.context.chatId"],
            span.attributes["ai.settings.context.chat_id"],
            span.attributes["langfuse.session.id"],
            span.attributes["n8n.workflow.custom.session_id"],
            span.attributes["n8n.node.custom.session_id"],
            span.attributes["gen_ai.session.id"],
            span.attributes["gen_ai.thread.id"],
            span.attributes["spring.ai.chat.client.conversation.id"]
            ], "\n"))
          - >-
            set(span.cache["name"], ExtractPatterns(span.cache["names"],
            "^(?:(?:<nil>|None|null|undefined|unknown|)(?:\n|\\z))*(?P<first>.*)")["first"])
          - set(span.cache["name"], Trim(span.cache["name"], "\"")) where span.attributes["mlflow.spanType"] != nil
          - set(span.cache["start"], span.start_time_unix_nano)
          - set(span.cache["start"], 0) where IsRootSpan()
          - set(span.cache["has root"], true) where IsRootSpan()
          - >-
            set(span.cache["earliest"], span.cache["start"]) where span.cache["name"] != ""
            and (span.cache["earliest"] == nil or span.cache["start"] <= span.cache["earliest"])
          - >-
            set(span.cache["session"], span.cache["name"])
            where span.cache["name"] != "" and span.cache["start"] == span.cache["earliest"]
          - >-
            set(span.cache["has steps"], true) where span.cache["has steps"] == nil and IsMatch(
            String(Keys(span.attributes)), "\"(gen_ai|llm|openinference|ai|traceloop|langsmith|langfuse|mlflow)\\.")

      # An agent's whole trace that names no session is a session of its own. Any other may yet name one, and is kept.
      - context: span
        shared_cache: true
        statements:
          - >-
            set(span.cache["session"], span.trace_id.string)
            where span.cache["session"] == nil and span.cache["has root"] == true and span.cache["has steps"] == true
          # `spanvet run` needs every span of its test sessions.
          - >-
            set(span.cache["is test"], true)
            where HasPrefix(span.trace_id.string, "7e57ca5e5d") or IsMatch(span.cache["session"], "spanvet-[0-9a-f]{8}-")

      # OpenTelemetry's rule: keep what has `rv` >= `th`. Both are 14 hex digits; 72057594037927936 is 16^14.
      - context: span
        shared_cache: true
        conditions: ['span.cache["session"] != nil and span.cache["is test"] == nil']
        statements:
          - set(span.cache["rv"], Substring(SHA256(span.cache["session"]), 0, 14))
          - set(span.cache["share"], Double(${env:SPANVET_SAMPLE_PERCENT:-10}) / 100.0)
          - set(span.cache["share"], 1.0) where span.cache["share"] > 1.0
          - set(span.cache["th"], Format("%014x", [72057594037927936 - Int(span.cache["share"] * 72057594037927936.0)]))
          # An earlier sampler by session nests with this one, and the stricter counts. What another drew passes as it is.
          - >-
            set(span.cache["before"], ExtractPatterns(span.trace_state,
            "^(?:(?:.*,)?\\s*ot=(?:[^,]*;)?th:(?P<th>0*[1-9a-f][0-9a-f]*))?")["th"])
          - set(span.cache["applies"], false)
          - >-
            set(span.cache["applies"], true)
            where span.cache["before"] == "" or Index(span.trace_state, Concat(["rv", span.cache["rv"]], ":")) >= 0
          - set(span.cache["th"], span.cache["before"]) where span.cache["before"] > span.cache["th"]
          - >-
            set(span.trace_state["ot"], Format("th:%s;rv:%s", [span.cache["th"], span.cache["rv"]]))
            where span.cache["applies"] == true
          - >-
            set(span.attributes["spanvet.drop"], true)
            where span.cache["applies"] == true and span.cache["rv"] < span.cache["th"]

  # Drops the marked traces. It remembers each choice, so that a span which comes late goes the way of its trace.
  tail_sampling/drop:
    decision_wait: 1s
    num_traces: 100000
    block_on_overflow: true
    decision_cache: {sampled_cache_size: 1000000, non_sampled_cache_size: 1000000}
    policies:
      - name: unmarked
        type: not
        not:
          not_sub_policy: {name: marked, type: boolean_attribute, boolean_attribute: {key: spanvet.drop, value: true}}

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
      block_on_overflow: true  # the samplers have answered the sender already, and would drop what is refused here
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
      processors: [memory_limiter, tail_sampling/gather, transform/draw, tail_sampling/drop]
      exporters: [otlp_http/spanvet]
    logs:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [otlp_http/spanvet]
  telemetry:
    metrics:
      readers:
        - pull: {exporter: {prometheus: {host: 127.0.0.1, port: "${env:COLLECTOR_METRICS_PORT:-8888}"}}}
