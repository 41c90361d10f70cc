# Takes effect in pods with an injected proxy that have this annotation:
#   sidecar.istio.io/bootstrapOverride: ${name}
apiVersion: v1
kind: ConfigMap
${metadata}
data:
  custom_bootstrap.json: |
    ${stats_tags}
