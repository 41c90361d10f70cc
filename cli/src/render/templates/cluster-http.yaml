# Each open stream or WebSocket takes one of these, and Envoy's default is 1,024.
circuit_breakers:
  thresholds: [{max_connections: 100000, max_pending_requests: 100000, max_requests: 100000}]
typed_extension_protocol_options:
  envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
    "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
    # HTTP/2 callers, gRPC among them, stay on HTTP/2.
    use_downstream_protocol_config: {http_protocol_options: {}, http2_protocol_options: {}}
