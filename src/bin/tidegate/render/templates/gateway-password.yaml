provider:
  type: Kubernetes
  kubernetes:
    envoyDeployment:
      container:
        env:
        - name: ${variable}
          valueFrom:
            secretKeyRef: {name: tidegate-redis, key: password}
