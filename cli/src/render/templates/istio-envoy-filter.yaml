apiVersion: networking.istio.io/v1alpha3
kind: EnvoyFilter
${metadata}
spec:
  ${target}
  configPatches:
  ${patches}
