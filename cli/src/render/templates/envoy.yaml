admin:
  address: ${admin}
${stats_tags}
static_resources:
  listeners:
  - name: main
    address: ${listen}
    filter_chains:
    - filters:
      - name: envoy.filters.network.http_connection_manager
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
          stat_prefix: main
          ${client_address}
          upgrade_configs: [{upgrade_type: websocket}]
          access_log:
          - name: envoy.access_loggers.stdout
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.access_loggers.stream.v3.StdoutAccessLog
              log_format:
                # `tidegate replay` reads these lines.
                json_format:
                  time: "%START_TIME%"
                  ip: "%DOWNSTREAM_REMOTE_ADDRESS_WITHOUT_PORT%"
                  method: "%REQ(:METHOD)%"
                  host: "%REQ(:AUTHORITY)%"
                  path: "%REQ(:PATH)%"
                  status: "%RESPONSE_CODE%"
                  details: "%RESPONSE_CODE_DETAILS%"
                  would_reject: "%FILTER_STATE(wasm.tidegate_would_reject:PLAIN)%"
                  delayed: "%FILTER_STATE(wasm.tidegate_delayed:PLAIN)%"
          route_config:
            virtual_hosts:
            - name: all
              domains: ["*"]
              routes:
              - name: default
                match: {prefix: /}
                ${action}
          http_filters:
          ${filters}
          - name: envoy.filters.http.router
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
  ${more_listeners}
  ${clusters}
