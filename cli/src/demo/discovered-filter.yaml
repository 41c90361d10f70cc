- name: tidegate
  config_discovery:
    config_source: {path_config_source: {path: ./filter.yaml}}
    type_urls: [type.googleapis.com/envoy.extensions.filters.http.wasm.v3.Wasm]
