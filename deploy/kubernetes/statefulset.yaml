# Three workers. docs/clusters.md says how to use them. This has not run on a cluster.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: teletensor
  labels:
    app.kubernetes.io/name: teletensor
spec:
  serviceName: teletensor
  replicas: 3
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app.kubernetes.io/name: teletensor
  template:
    metadata:
      labels:
        app.kubernetes.io/name: teletensor
    spec:
      # Or Services would add variables such as TELETENSOR_METRICS_PORT=tcp://..., which a worker reads as flags.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001 # The image's user. The kubelet cannot tell from a name that it is not root.
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: worker
          image: teletensor:0.1.0 # Build the Dockerfile's `worker` target, and put your registry's name for it here.
          command:
            - teletensor
            - worker
            - --listen=0.0.0.0:7470
            # Peers then use this name, even if the client comes through a forwarded port.
            - --advertise=$(POD_NAME).teletensor.$(POD_NAMESPACE).svc:7470
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef:
                  fieldPath: metadata.name
            - name: POD_NAMESPACE
              valueFrom:
                fieldRef:
                  fieldPath: metadata.namespace
            - name: TELETENSOR_TOKEN
              valueFrom:
                secretKeyRef:
                  name: teletensor
                  key: token
            # Fixed, so that a NetworkPolicy can admit it.
            - name: TELETENSOR_DIRECT_PORT
              value: "7480"
            - name: TELETENSOR_METRICS_PORT
              value: "9470"
            - name: TELETENSOR_LOG_FORMAT
              value: json
            # BLAS would start a thread for each core of the node.
            - name: OMP_NUM_THREADS
              valueFrom:
                resourceFieldRef:
                  resource: requests.cpu
          ports:
            - name: grpc
              containerPort: 7470
            - name: direct
              containerPort: 7480
            - name: metrics
              containerPort: 9470
          resources:
            requests:
              cpu: "2"
              memory: 4Gi
            limits:
              memory: 4Gi # Tensors may take 80% of it.
          # The kubelet's probes carry no token, which health alone does not need. They use no TLS, and no port's name.
          startupProbe:
            grpc:
              port: 7470
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            grpc:
              port: 7470
            timeoutSeconds: 5
          # Five minutes, because a restart loses every tensor, and a long kernel can keep Python from answering.
          livenessProbe:
            grpc:
              port: 7470
            periodSeconds: 30
            timeoutSeconds: 10
            failureThreshold: 10
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
