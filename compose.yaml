# A Collector in front of spanvet. Agents send to port 4317 or 4318, and the pages are at http://127.0.0.1:14318/.
# It needs two tokens, from the environment or from a file .env beside this one. See docs/collector.md.
name: spanvet

services:
  spanvet:
    build: .
    environment:
      SPANVET_SEND_TOKEN: &send-token ${SPANVET_SEND_TOKEN:?make one with openssl rand -hex 24}
      SPANVET_READ_TOKEN: ${SPANVET_READ_TOKEN:?make one with openssl rand -hex 24}
    ports: ["127.0.0.1:14318:4318"]
    volumes: ["data:/data"]
    init: true
    restart: unless-stopped
    stop_grace_period: 1m

  # It does not wait for spanvet: until that is up, the queue holds what arrives.
  collector:
    image: otel/opentelemetry-collector-contrib:0.165.0
    command: ["--config", "/configs/${COLLECTOR_CONFIG:-durable}.yaml"]
    environment:
      COLLECTOR_HOST: 0.0.0.0
      COLLECTOR_QUEUE_DIR: /queue
      SPANVET_URL: http://spanvet:4318
      SPANVET_SEND_TOKEN: *send-token
      SPANVET_SAMPLE_PERCENT:  # these three pass through where they are set
      BACKEND_URL:
      BACKEND_AUTHORIZATION:
    # The Collector asks senders for no token, so only this machine can reach it.
    ports: ["127.0.0.1:4317:4317", "127.0.0.1:4318:4318"]
    volumes: ["./collector-config:/configs:ro", "queue:/queue"]
    user: "10001:10001"
    depends_on:
      queue-owner: {condition: service_completed_successfully}
    restart: unless-stopped
    stop_grace_period: 1m

  # A new volume belongs to root, and the Collector's image has no program to change that.
  queue-owner:
    image: python:3.11-slim
    command: ["install", "--directory", "--owner", "10001", "--group", "10001", "--mode", "700", "/queue"]
    volumes: ["queue:/queue"]
    network_mode: none

volumes:
  data:
  queue:
