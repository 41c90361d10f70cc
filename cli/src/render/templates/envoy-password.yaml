environment_variables: {host_env_keys: [${text}]}
# Older Envoys reuse a VM that lacks the variable, unless this differs too. Counters are not affected.
configuration: {"@type": type.googleapis.com/google.protobuf.StringValue, value: ${text}}
