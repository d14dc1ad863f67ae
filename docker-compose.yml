# A lab: PostgreSQL, the server and a CPU agent. docs/lab.md has the first-time steps.
name: latlab

x-latlab: &latlab
  build: .
  init: true
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-agent: &agent
  <<: *latlab
  depends_on:
    server: {condition: service_healthy}
  volumes: ["locks:/locks"]  # agents on one machine take turns

services:
  db:
    image: postgres:17
    user: postgres
    restart: unless-stopped
    environment:
      POSTGRES_USER: latlab
      POSTGRES_DB: latlab
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?put POSTGRES_PASSWORD in .env}
    volumes: ["database:/var/lib/postgresql/data"]
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, latlab]
      interval: 5s
      retries: 12

  server:
    <<: *latlab
    command: [serve, --host, 0.0.0.0, --port, "8000"]
    environment:
      LATLAB_DB: postgresql://latlab@db:5432/latlab
      PGPASSWORD: ${POSTGRES_PASSWORD:?put POSTGRES_PASSWORD in .env}
    ports: ["${LATLAB_ADDRESS:-127.0.0.1}:8000:8000"]
    depends_on:
      db: {condition: service_healthy}
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/healthz')"]
      interval: 30s
      start_period: 30s
      start_interval: 2s

  cpu:
    <<: *agent
    command: [agent, --name, cpu, --runtime, onnxruntime]
    environment:
      LATLAB_SERVER: http://server:8000
      LATLAB_TOKEN: ${CPU_TOKEN:-}

  cuda:
    <<: *agent
    profiles: [cuda]
    build:
      context: .
      args: {EXTRAS: torch, TORCH_INDEX: "${TORCH_INDEX:-}"}
    command: [agent, --name, gpu, --runtime, torch, --provider, cuda, --batch, "${GPU_BATCH:-64}"]
    environment:
      LATLAB_SERVER: http://server:8000
      LATLAB_TOKEN: ${GPU_TOKEN:-}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

  android:
    <<: *agent
    profiles: [android]
    build:
      context: .
      args: {EXTRAS: tflite, DEBIAN_PACKAGES: adb}
    command: [agent, --name, phone, --runtime, tflite, --adb, "${PHONE_SERIAL:-set-PHONE_SERIAL}",
              --benchmark-model, /opt/benchmark_model]
    environment:
      LATLAB_SERVER: http://server:8000
      LATLAB_TOKEN: ${PHONE_TOKEN:-}
    group_add: ["${USB_GROUP_ID:-46}"]  # the host's group for phones: plugdev on Debian
    device_cgroup_rules: ["c 189:* rw"]  # USB devices, which get a new number when replugged
    volumes:
      - locks:/locks
      - adb-keys:/home/latlab/.android
      - /dev/bus/usb:/dev/bus/usb
      - ${BENCHMARK_MODEL:-./benchmark_model}:/opt/benchmark_model:ro

volumes:
  database:
  locks:
  adb-keys:
