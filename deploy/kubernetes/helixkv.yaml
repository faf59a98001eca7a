# One store. It needs the image of deploy/docker, and its tenants and certificate:
#     kubectl create secret generic helixkv --from-file=tenants.yaml --from-file=server.pem --from-file=server.key
apiVersion: v1
kind: Service
metadata:
  name: helixkv
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/name: helixkv
  ports:
    - name: grpc
      port: 7470
    - name: http
      port: 7471
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: helixkv
spec:
  serviceName: helixkv
  # Replicas would be separate stores, not copies.
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: helixkv
  template:
    metadata:
      labels:
        app.kubernetes.io/name: helixkv
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "7471"
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 7470
        fsGroup: 7470
        fsGroupChangePolicy: OnRootMismatch
        # This blocks io_uring. For that, copy deploy/docker/seccomp.json to each node's kubelet seccomp folder, and use
        # {type: Localhost, localhostProfile: seccomp.json}.
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: helixkv
          image: helixkv
          imagePullPolicy: IfNotPresent
          args:
            - serve
            - --listen=0.0.0.0:7470
            - --tenants=/etc/helixkv/tenants.yaml
            - --tls-cert=/etc/helixkv/server.pem
            - --tls-key=/etc/helixkv/server.key
            # The flag opens /metrics and /health alone; gRPC still needs a tenant's token.
            - --http=0.0.0.0:7471
            - --allow-unauthenticated
            - --dram=8GiB
            - --disk=90GiB
          ports:
            - name: grpc
              containerPort: 7470
            - name: http
              containerPort: 7471
          # The ports open once the disk has been recovered. Kubernetes's gRPC probes cannot do TLS.
          startupProbe:
            httpGet:
              path: /health
              port: http
            periodSeconds: 2
            failureThreshold: 300
          readinessProbe:
            httpGet:
              path: /health
              port: http
            timeoutSeconds: 5
          # A degraded tier still answers 200, since a restart would not mend a drive.
          livenessProbe:
            httpGet:
              path: /health
              port: http
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests:
              cpu: "2"
              memory: 10Gi
            limits:
              memory: 10Gi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: data
              mountPath: /var/lib/helixkv
            - name: secrets
              mountPath: /etc/helixkv
              readOnly: true
      volumes:
        - name: secrets
          secret:
            secretName: helixkv
            defaultMode: 0440
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 100Gi
