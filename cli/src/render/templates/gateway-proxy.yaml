# Takes effect once the Gateway has this in spec.infrastructure:
#   parametersRef: {group: gateway.envoyproxy.io, kind: EnvoyProxy, name: ${name}}
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: EnvoyProxy
${metadata}
spec:
  # Without this, it would replace the EnvoyProxy of the GatewayClass.
  mergeType: StrategicMerge
  bootstrap:
    type: Merge
    value: |
      ${stats_tags}
  ${password}
