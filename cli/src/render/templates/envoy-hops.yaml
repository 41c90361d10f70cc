# The client is the connection's peer, or with N hops the Nth entry from the end of X-Forwarded-For.
use_remote_address: true
xff_num_trusted_hops: ${hops}
