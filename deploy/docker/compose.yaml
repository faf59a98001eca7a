# In this folder: docker compose up
name: helixkv
services:
  helixkv:
    build:
      context: ../..
      dockerfile: deploy/docker/Dockerfile
    image: helixkv
    # Only this host and this project's containers reach the ports. Before you publish them further, add --tenants.
    command:
      - serve
      - --listen=0.0.0.0:7470
      - --http=0.0.0.0:7471
      - --allow-unauthenticated
      - --dram=1GiB
      - --disk=10GB
    ports:
      - 127.0.0.1:7470:7470
      - 127.0.0.1:7471:7471
    volumes:
      - data:/var/lib/helixkv
    healthcheck:
      test: [CMD, helixkv, stats, --timeout=5]
      interval: 10s
      start_period: 5m
    restart: unless-stopped
    stop_grace_period: 1m
    read_only: true
    cap_drop: [ALL]
    security_opt:
      - no-new-privileges:true
      # Docker's own profile blocks io_uring, which leaves the slower thread pool.
      - seccomp:./seccomp.json
volumes:
  data:
