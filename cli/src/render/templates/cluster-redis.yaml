# Carries the filter's calls as raw TCP, which lets it speak Redis's protocol.
upstream_config:
  name: envoy.upstreams.http.tcp
  typed_config:
    "@type": type.googleapis.com/envoy.extensions.upstreams.http.tcp.v3.TcpConnectionPoolProto
${tls}
