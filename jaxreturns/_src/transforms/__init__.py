"""A routine under JAX's transformations: the primitive, its gradients, and sharding."""
