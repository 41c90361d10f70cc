- name: tidegate
  typed_config:
    "@type": type.googleapis.com/envoy.extensions.filters.http.wasm.v3.Wasm
    config:
      name: ${name}
      failure_policy: FAIL_RELOAD
      vm_config:
        vm_id: tidegate
        runtime: envoy.wasm.runtime.v8
        code: {local: {filename: ${module}}}
        ${environment}
      configuration:
        "@type": type.googleapis.com/google.protobuf.StringValue
        value: |
          ${policy}
