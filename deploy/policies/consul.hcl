# What a scheduler needs of Consul, if any replicas register there.
service_prefix "" {
  policy = "read"
}

# Consul hides a service's instances from a token that cannot read their nodes.
node_prefix "" {
  policy = "read"
}
