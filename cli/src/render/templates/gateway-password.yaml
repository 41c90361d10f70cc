provider:
  type: Kubernetes
  kubernetes:
    envoyDeployment:
      container:
        env:
        - name: ${variable}
          valueFrom:
            # Optional, so that a missing Secret does not keep Envoy's pods from starting.
            secretKeyRef: {name: tidegate-redis, key: password, optional: true}
