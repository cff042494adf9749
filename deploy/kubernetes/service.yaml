# Headless: a session needs each worker by its own name, such as teletensor-0.teletensor, and never a balanced one.
apiVersion: v1
kind: Service
metadata:
  name: teletensor
  labels:
    app.kubernetes.io/name: teletensor
spec:
  clusterIP: None
  # Or a worker that is too busy for a probe would lose its name, and its peers could not fetch from it.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: teletensor
  ports:
    - name: grpc
      port: 7470
    - name: direct
      port: 7480
