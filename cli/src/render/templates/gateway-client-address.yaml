apiVersion: gateway.envoyproxy.io/v1alpha1
kind: ClientTrafficPolicy
${metadata}
spec:
  targetRefs:
  - ${gateway}
  clientIPDetection:
    xForwardedFor:
      ${setting}
