- name: envoy.filters.http.jwt_authn
  typed_config:
    "@type": type.googleapis.com/envoy.extensions.filters.http.jwt_authn.v3.JwtAuthentication
    providers:
      main:
        issuer: ${issuer}
        audiences: ${audiences}
        local_jwks: {filename: ${jwks}}
        forward: true
        payload_in_metadata: ${payload}
    rules:
    # A bad token gets 401. A request with no token goes on, with no claims.
    - match: {prefix: /}
      requires:
        requires_any:
          requirements: [{provider_name: main}, {allow_missing: {}}]
