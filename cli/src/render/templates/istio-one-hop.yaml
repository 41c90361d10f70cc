original_ip_detection_extensions:
- name: envoy.http.original_ip_detection.xff
  typed_config:
    "@type": type.googleapis.com/envoy.extensions.http.original_ip_detection.xff.v3.XffConfig
    # With the peer appended, Tidegate can tell that the address is not merely the caller's word.
    skip_xff_append: false
