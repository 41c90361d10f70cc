apiVersion: gateway.envoyproxy.io/v1alpha1
kind: EnvoyExtensionPolicy
${metadata}
spec:
  targetRefs:
  - ${gateway}
  wasm:
  - name: ${name}
    code:
      type: Image
      image:
        url: ${url}
        pullSecretRef: ${pull_secret}
    failOpen: ${fail_open}
    env: ${environment}
    config:
      ${policy}
