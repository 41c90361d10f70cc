typed_extension_protocol_options:
  envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
    "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
    # HTTP/2 callers, gRPC among them, stay on HTTP/2.
    use_downstream_protocol_config: {http_protocol_options: {}, http2_protocol_options: {}}
