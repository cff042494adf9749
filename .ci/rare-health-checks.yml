# Each check starts an interpreter in each container, on cores that the other steps need.
x-worker: &worker
  healthcheck: { interval: 20s }

services:
  worker0: *worker
  worker1: *worker
  worker2: *worker
