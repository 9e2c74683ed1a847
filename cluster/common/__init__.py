"""What the ingress, the controller and the workers share: messages, connections and Ray's calls."""
