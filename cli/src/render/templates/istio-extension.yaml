apiVersion: extensions.istio.io/v1alpha1
kind: ${kind}
${metadata}
spec:
  ${target}
  ${direction}
  phase: ${phase}
  ${module}
