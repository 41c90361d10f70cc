apiVersion: gateway.envoyproxy.io/v1alpha1
kind: EnvoyPatchPolicy
${metadata}
spec:
  targetRef: ${gateway}
  type: JSONPatch
  jsonPatches:
  - type: type.googleapis.com/envoy.config.cluster.v3.Cluster
    name: ${name}
    operation:
      op: add
      path: ""
      value:
        ${cluster}
