- {op: test, path: /spec/workerGroupSpecs/1/groupName, value: executor}
- op: replace
  path: /spec/workerGroupSpecs/1/template/spec
  value:
    restartPolicy: Never
    automountServiceAccountToken: false
    initContainers:
      - name: docker
        image: docker:28-dind
        restartPolicy: Always
        command: [dind, dockerd, "--host=unix:///run/engine/socket", --group=1000]
        securityContext: {privileged: true}
        startupProbe:
          exec: {command: [docker, "--host=unix:///run/engine/socket", info]}
          failureThreshold: 30
        resources:
          limits: {cpu: "8", memory: 24Gi}
        volumeMounts:
          - {name: engine, mountPath: /run/engine}
          - {name: images, mountPath: /var/lib/docker}
          - {name: cache, mountPath: /cache}  # Prepared repositories are mounted from here, by the same path.
    containers:
      - name: ray
        image: repairgym
        env:
          - {name: DOCKER_HOST, value: "unix:///run/engine/socket"}
          - {name: REPAIRGYM_CACHE, value: /cache}
        ports:
          - {name: metrics, containerPort: 8080}
        resources:
          limits: {cpu: "1", memory: 4Gi}
        securityContext:
          runAsNonRoot: true
          runAsUser: 1000
          runAsGroup: 1000
          allowPrivilegeEscalation: false
          capabilities: {drop: [ALL]}
          seccompProfile: {type: RuntimeDefault}
        volumeMounts:
          - {name: engine, mountPath: /run/engine}
          - {name: cache, mountPath: /cache}
    volumes:
      - {name: engine, emptyDir: {}}
      - {name: images, emptyDir: {}}
      - {name: cache, emptyDir: {}}
