# Three workers for a client on this host, at localhost:7470, 7471 and 7472.
#
# The default token is public, so the ports are published on loopback only. Set TELETENSOR_TOKEN before opening them.

x-token: &token
  TELETENSOR_TOKEN: ${TELETENSOR_TOKEN:-local-development}

x-worker: &worker
  build: { context: ., target: worker }
  environment:
    <<: *token
    # The workers share this host's cores, and BLAS threads that wait for one another slow small ops many times over.
    OMP_NUM_THREADS: ${OMP_NUM_THREADS:-1}
  cap_drop: [ALL]
  volumes: ["data:/data"]
  healthcheck:
    test: [CMD, python, healthcheck.py]
    interval: 5s
    timeout: 10s
    start_period: 60s

# The host knows the workers by their published ports, and they know each other by the names that they advertise.
# A direct port is published under its own number, since a worker tells its clients that number.
services:
  worker0:
    <<: *worker
    command: teletensor worker --listen 0.0.0.0:7470 --direct-port 7480 --data-dir /data --advertise worker0:7470
    ports: ["127.0.0.1:7470:7470", "127.0.0.1:7480:7480"]
  worker1:
    <<: *worker
    command: teletensor worker --listen 0.0.0.0:7470 --direct-port 7481 --data-dir /data --advertise worker1:7470
    ports: ["127.0.0.1:7471:7470", "127.0.0.1:7481:7481"]
  worker2:
    <<: *worker
    command: teletensor worker --listen 0.0.0.0:7470 --direct-port 7482 --data-dir /data --advertise worker2:7470
    ports: ["127.0.0.1:7472:7470", "127.0.0.1:7482:7482"]

  tests:
    profiles: [tests]
    build: { context: ., target: tests }
    environment:
      <<: *token
      TELETENSOR_CLUSTER: worker0:7470,worker1:7470,worker2:7470
    depends_on:
      worker0: { condition: service_healthy }
      worker1: { condition: service_healthy }
      worker2: { condition: service_healthy }

volumes:
  data:
